"""The flags of icefall's zipformer/ctc_decode.py and decode.py that differ from ours."""

import logging
from dataclasses import dataclass
from typing import Any

from nunatak.config import flag, option, options_of
from nunatak.decoding.methods import METHODS
from nunatak.recipe.icefall.lm_flags import LM_ADVICE, NEURAL_METHODS, translate_lm_flags
from nunatak.recipe.icefall.train_flags import TRAIN_ADVICE, give

logger = logging.getLogger(__name__)

_READS = {kind.name: options_of([kind]) for kind in METHODS}
_NO_LM = {"lm_scale": 0.0, "length_bonus": 0.0}
_NO_PENALTY = {"blank_penalty": 0.0}
_HLG_SCALE, _NBEST_SCALE = {"lm_scale": 0.6}, {"nbest_scale": 1.0}
# Each of icefall's names stands for one of our methods, with some defaults of icefall's.
_METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in _READS},
    "greedy_search": ("greedy_search", _NO_PENALTY),
    "modified_beam_search": ("modified_beam_search", _NO_LM | _NO_PENALTY | {"length_norm": True}),
    "1best": ("1best", _HLG_SCALE),
    "nbest": ("nbest", _HLG_SCALE | _NBEST_SCALE),
    "nbest-oracle": ("nbest-oracle", _HLG_SCALE | _NBEST_SCALE),
    "nbest-rescoring": ("nbest-rescoring", _NBEST_SCALE),
    "ctc-greedy-search": ("ctc-decoding", {}),
    "ctc-prefix-beam-search": ("ctc-beam-search", _NO_LM | {"beam_size": 4}),
    "attention-decoder-rescoring-no-ngram": ("attention-decoder", _NO_LM),
    "attention-decoder-rescoring-with-ngram": ("attention-decoder", {}),
    "ctc-prefix-beam-search-attention-decoder-rescoring": (
        "attention-decoder",
        _NO_LM | {"beam_size": 8},
    ),
    **NEURAL_METHODS,
}
_LOOPED = ("num_paths", "nbest_scale", "beam_size", "lm_dir")
_DECODES_ALL = "Decoding takes every cut as it is, longest first. Leave the flag out."
_IN_CHECKPOINT = "The checkpoint holds the model's settings. Leave the flag out."
DECODE_ADVICE = TRAIN_ADVICE | {
    **dict.fromkeys(("att_rate", "num_decoder_layers", "attention_dim", "nhead"), _IN_CHECKPOINT),
    **dict.fromkeys(("bucketing_sampler", "num_buckets", "shuffle", "drop_last"), _DECODES_ALL),
    **dict.fromkeys(("enable_spec_aug", "spec_aug_time_warp_factor", "enable_musan"), _DECODES_ALL),
    "concatenate_cuts": _DECODES_ALL,
    **LM_ADVICE,
    **dict.fromkeys(
        ("beam", "max_contexts", "max_states"),
        "It is for fast_beam_search. Use modified_beam_search, with --beam-size and --lm.",
    ),
    "context_file": "Give --hotwords FILE, with a beam search.",
    "context_score": "Give --hotword-boost.",
    "skip_scoring": "`nunatak transcribe` writes transcripts without scoring them.",
    "num_decode_streams": "--chunk-size gives the text of live streams, in batches of any size.",
}


@dataclass(frozen=True)
class IcefallDecodeFlags:
    """icefall's flags. Those for the model's sizes and heads are checked against the checkpoint."""

    decoding_method: str | None = option(
        None, "--method, under any of icefall's names and with its defaults."
    )
    max_sym_per_frame: int | None = option(None, "Must be 1.", at_least=1, at_most=1)
    hlg_scale: float | None = option(
        None, "Same as --lm-scale, for 1best and nbest.", at_least=0, at_most=100
    )


@dataclass(frozen=True)
class RepeatedHeadFlags:
    """The flags of training for the heads, which icefall repeats at decoding."""

    use_ctc: bool | None = option(None, "The model has a CTC head.")
    use_transducer: bool | None = option(None, "The model has a transducer.")
    ctc_loss_scale: float | None = option(None, "CTC weight in training.", at_least=0)
    context_size: int | None = option(None, "Predictor context, in tokens.", at_least=1)
    decoder_dim: int | None = option(None, "Predictor dimension.", at_least=1)
    joiner_dim: int | None = option(None, "Joiner dimension.", at_least=1)


def translate_decode_flags(flags: dict[str, Any], faults: list[str]) -> None:
    """Replace icefall's flags with ours."""
    name, hlg_scale = flags.pop("decoding_method", None), flags.pop("hlg_scale", None)
    flags.pop("max_sym_per_frame", None)  # The parser accepts only 1.
    if name is None and flags.get("method") in NEURAL_METHODS:  # conformer_ctc's flag is --method.
        name = flags.pop("method")
    name, idle = translate_lm_flags(name, flags, faults)
    defaults: dict[str, Any] = {}
    if name in _METHODS:
        method, defaults = _METHODS[name]
        give(flags, "method", method, "decoding_method", faults)
        if _NO_LM.items() <= defaults.items() and (flags.get("lm") or flags.get("lm_scale")):
            # Shallow fusion is not icefall's search, so its scales are tuned as usual.
            defaults = {key: defaults[key] for key in defaults.keys() - {*_NO_LM, "length_norm"}}
        if flags.get("neural_lm") and not (defaults | flags).get("neural_lm_fusion"):
            defaults = {key: defaults[key] for key in defaults.keys() - {"length_norm"}}
    elif name:
        nearest = "modified_beam_search" if "beam_search" in name else "greedy_search"
        nearest = nearest if "_" in name else "ctc-beam-search"
        faults.append(
            f"--decoding-method {name} is not offered. The nearest is {nearest}, and "
            "docs/from-icefall.md lists the others."
        )
        return
    method = flags.get("method", "ctc-decoding")
    if hlg_scale is not None and method in ("1best", "nbest", "nbest-oracle"):
        give(flags, "lm_scale", hlg_scale, "hlg_scale", faults)
    elif hlg_scale is not None and name:
        idle.append("hlg_scale")
    elif hlg_scale is not None:
        faults.append(f"--method {method} does not use --hlg-scale. See --lm-scale.")
    flags.update(defaults | flags)
    # icefall's results loop over several methods with one set of flags.
    if name and method in _READS:
        unread = [each for each in _LOOPED if each in flags and each not in _READS[method]]
        for each in unread:
            del flags[each]
        idle += unread
    if idle:
        logger.warning("%s does not use %s.", name, " or ".join(map(flag, idle)))
