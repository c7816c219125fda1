"""The options of an import. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option


@dataclass(frozen=True)
class ImportConfig:
    """The import."""

    lang_dir: Path | None = option(
        None, "The model's lang_char or lang_bpe_N folder (default: the repository's)."
    )
    output: Path | None = option(None, "Checkpoint to write.")
    sample_rate: int = option(16000, "Sample rate of its training audio.", at_least=1000)
    feature_scale: float | None = option(
        None, "A Conformer's use_feat_batchnorm, if that number is not in the file.", at_least=1e-9
    )
    num_heads: tuple[int, ...] = option(
        (), "A Zipformer's attention heads per stack, if its weights are ambiguous.", at_least=1
    )
    attention_decoder_num_heads: int | None = option(
        None, "Attention heads of its decoder (default: the file's, or 8).", at_least=1
    )
    tail_frames: int | None = option(
        None,
        "Tail padding of a causal model, in 20 ms frames (default: 15, as in icefall).",
        at_least=0,
        at_most=500,
    )
