"""The options of an import. Reading them needs no torch, so --help is quick."""

from dataclasses import dataclass
from pathlib import Path

from nunatak.config import option


@dataclass(frozen=True)
class ImportConfig:
    """The import."""

    lang_dir: Path | None = option(
        None, "The lang_char or lang_bpe_N that it was trained with. A repository brings its own."
    )
    output: Path | None = option(None, "The checkpoint to write.")
    sample_rate: int = option(16000, "The rate of the audio behind its features.", at_least=1000)
    feature_scale: float | None = option(
        None, "A Conformer's use_feat_batchnorm, if that number is not in the file.", at_least=1e-9
    )
    num_heads: tuple[int, ...] = option(
        (), "A Zipformer's heads in each stack, if its weights leave them open.", at_least=1
    )
    attention_decoder_num_heads: int | None = option(
        None, "The heads of its attention decoder, if not 8 and not in the file.", at_least=1
    )
    tail_frames: int | None = option(
        None,
        "The frames of 20 ms that pad each utterance of a causal model, so that its last word is "
        "not lost (default: 15, as in icefall).",
        at_least=0,
        at_most=500,
    )
