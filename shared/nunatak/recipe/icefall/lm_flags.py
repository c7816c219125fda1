"""icefall's decoding methods and flags for neural LMs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nunatak.config import flag, option, options_of
from nunatak.recipe.icefall.train_flags import give

_PLAIN = {"lm_scale": 0.0, "length_bonus": 0.0, "neural_length_bonus": 0.0, "beam_size": 4}
_RESCORE = _PLAIN | {"blank_penalty": 0.0}
_FUSE = _RESCORE | {"neural_lm_fusion": True, "neural_lm_scale": 0.3, "length_norm": True}
_CTC = "ctc-beam-search", _PLAIN | {"neural_lm_fusion": True}
# Our method for each name, with icefall's defaults. Scales that it sweeps are tuned on dev.
NEURAL_METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "modified_beam_search_lm_shallow_fusion": ("modified_beam_search", _FUSE),
    "modified_beam_search_LODR": ("modified_beam_search", _FUSE | {"lodr": True}),
    "modified_beam_search_lm_rescore": ("modified_beam_search", _RESCORE),
    "modified_beam_search_lm_rescore_LODR": ("modified_beam_search", _RESCORE | {"lodr": True}),
    "ctc-prefix-beam-search-shallow-fussion": _CTC,  # icefall's spelling
    "ctc-prefix-beam-search-shallow-fusion": _CTC,
    "rnn-lm": ("attention-decoder", {}),
}
_TRANSFORMER_FLAGS = (
    "exp_dir dim_feedforward encoder_dim embedding_dim nhead num_layers tie_weights"
)
LM_ADVICE = dict.fromkeys(
    (f"transformer_lm_{name}" for name in _TRANSFORMER_FLAGS.split()),
    "icefall's Transformer LM cannot be loaded. Use its RNN-LM, or nunatak train-lm's Transformer.",
)


@dataclass(frozen=True)
class IcefallLmFlags:
    """icefall's flags for neural LMs. With its RNN-T methods, --lm-scale is the neural LM's."""

    lm_exp_dir: Path | None = option(None, "Folder of the LM's epoch-N.pt.")
    lm_epoch: int = option(7, "The LM's epoch.", at_least=0)
    lm_avg: int = option(1, "Same as --neural-lm-avg.", at_least=1)
    rnn_lm_exp_dir: Path | None = option(None, "Same as --lm-exp-dir, for rnn-lm.")
    rnn_lm_epoch: int = option(7, "Same as --lm-epoch, for rnn-lm.", at_least=0)
    rnn_lm_avg: int = option(2, "Same as --lm-avg, for rnn-lm.", at_least=1)
    use_shallow_fusion: bool | None = option(None, "Should agree with --decoding-method.")
    nnlm_scale: float | None = option(None, "Same as --neural-lm-scale.", at_least=0)
    tokens_ngram: int = option(
        2, "LODR's order. Ngram.arpa in --lang-dir is used if it is there.", at_least=1
    )
    ngram_lm_scale: float | None = option(None, "Same as --lodr-lm-scale.")
    lodr_ngram: Path | None = option(None, "Same as --lodr-lm; NAME.fst.txt reads NAME.arpa.")
    backoff_id: int | None = option(None, "Not needed, since LODR reads ARPA files.")


@dataclass(frozen=True)
class RepeatedLmFlags:
    """The LM's sizes, which are checked against its checkpoint."""

    lm_type: Literal["rnn", "transformer"] | None = option(None, "The kind of LM.")
    nnlm_type: Literal["rnn", "transformer"] | None = option(None, "The kind of LM.")
    lm_vocab_size: int | None = option(None, "Vocabulary size.", at_least=1)
    rnn_lm_embedding_dim: int | None = option(None, "Embedding size.", at_least=1)
    rnn_lm_hidden_dim: int | None = option(None, "Hidden size.", at_least=1)
    rnn_lm_num_layers: int | None = option(None, "Number of layers.", at_least=1)
    rnn_lm_tie_weights: bool | None = option(None, "The embedding is the output layer.")


def translate_lm_flags(
    name: str | None, flags: dict[str, Any], faults: list[str]
) -> tuple[str | None, list[str]]:
    """Replace the flags for icefall's method `name`.

    Return the name that remains in force, and the flags that it does not use.
    """
    theirs = {key: flags.pop(key) for key in options_of([IcefallLmFlags]) if key in flags}
    theirs = {key: value for key, value in theirs.items() if value is not None}
    prefix = "rnn_lm" if name == "rnn-lm" else "lm"
    has_lm = f"{prefix}_exp_dir" in theirs or flags.get("neural_lm")
    if name and NEURAL_METHODS.get(name) is _CTC:
        if flags.get("lodr_lm_scale") == 0:  # There, a scale of 0 turns its LM off.
            del flags["lodr_lm_scale"]
        if not theirs.get("nnlm_scale", has_lm):
            name = "ctc-prefix-beam-search"
    if name in NEURAL_METHODS:
        if not has_lm:
            faults.append(f"{name} needs {flag(f'{prefix}_exp_dir')} or --neural-lm.")
        _translate(name, prefix, theirs, flags, faults)
    elif not flags.get("neural_lm"):
        theirs |= {key: flags.pop(key) for key in options_of([RepeatedLmFlags]) if key in flags}
    if name is None:
        advice = "is for icefall's --decoding-method. With --method, see --neural-lm and --lodr."
        faults += (f"{flag(key)} {advice}" for key in theirs)
        return None, []
    return name, list(theirs)


def _translate(
    name: str, prefix: str, theirs: dict[str, Any], flags: dict[str, Any], faults: list[str]
) -> None:
    """Take from `theirs` the flags that the method uses."""

    def take(key: str) -> Any:
        return theirs.pop(key, getattr(IcefallLmFlags, key))

    method, defaults = NEURAL_METHODS[name]
    if folder := take(f"{prefix}_exp_dir"):
        path = folder / f"epoch-{take(f'{prefix}_epoch')}.pt"
        give(flags, "neural_lm", path, f"{prefix}_exp_dir", faults)
        give(flags, "neural_lm_avg", take(f"{prefix}_avg"), f"{prefix}_avg", faults)
    if method == "modified_beam_search" and "lm_scale" in flags:
        give(flags, "neural_lm_scale", flags.pop("lm_scale"), "lm_scale", faults)
    if "nnlm_scale" in theirs:
        give(flags, "neural_lm_scale", take("nnlm_scale"), "nnlm_scale", faults)
    if theirs.get("use_shallow_fusion") == ("neural_lm_fusion" in defaults):
        take("use_shallow_fusion")
    if "lodr" in defaults:
        if "ngram_lm_scale" in theirs:
            give(flags, "lodr_lm_scale", take("ngram_lm_scale"), "ngram_lm_scale", faults)
        if not flags.keys() & {"lodr_lm", "lodr_order"} and "lodr_ngram" not in theirs:
            order, pieces = take("tokens_ngram"), flags.get("bpe_model")
            lang_dir = flags.get("lang_dir") or (pieces and pieces.parent)
            if lang_dir and (found := lang_dir / f"{order}gram.arpa").is_file():
                flags["lodr_lm"] = found
            else:
                flags["lodr_order"] = order
    if "lodr_ngram" in theirs and ("lodr" in defaults or "lodr_lm_scale" in flags):
        path = take("lodr_ngram")
        arpa = path.with_name(path.name.replace(".fst.txt", ".arpa"))
        give(flags, "lodr_lm", arpa, "lodr_ngram", faults)
