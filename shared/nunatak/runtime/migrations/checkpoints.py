"""Reading the checkpoints of earlier releases as if this one had written them."""

from collections.abc import Mapping, Sequence
from typing import Any

from nunatak.files import digest

# Checkpoints of format 1 hold no checksum of their audio, so stage 1 keeps one under this key.
FORMAT_1_CHECKSUM = "first_release"
_FORMAT_1_AUDIO = "the first release's audio"
_OWN_ENCODER = ("deepspeech", "deepspeech2", "icefall_conformer", "huggingface")


def split_weight_name(name: str) -> str:
    """The name that a weight of a model in one piece has in a model of an encoder and heads."""
    module = name.partition(".")[0]
    if module in ("feedback", "feedbacks", "inter_outputs"):
        return f"inner.{name}"
    return name if module in ("output", "decoder") else f"encoder.{name}"


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no encoder apart from its heads, and kept the loop's place inside `data`.

    The parameters keep their order, so the optimiser's state, which goes by order, still fits.
    """
    state = {**state, "format_version": 2, "migrated": True}
    model = state.get("model_config", {}).get("model", "ctc")
    if state.get("task") == "ctc" and ":" not in model:  # A user's whole model stays in one piece.
        settings = dict(state.pop("model_settings", {}))
        settings.pop("inter_vocab_sizes", None)
        name = model if model in _OWN_ENCODER else "conformer"
        state["encoder"] = {"name": name, "config": state.get("model_config"), "settings": settings}
        state["model"] = {split_weight_name(key): tensor for key, tensor in state["model"].items()}
    if "identity" in state and state.get("task") == "ctc":
        state["identity"] = {"use_transducer": False, **state["identity"]}
    if "data" in state:
        state["epochs_done"] = state["data"]["epoch"] - 1
        state["max_frames"] = state["data"]["trained"][-1][0]["max_frames"]
    if "schedule" in state:
        before = state["schedule"]
        state["schedule"] = {
            "reductions": before["cuts"],
            "without_gain": before["validations_without_gain"],
        }
    return state


def resolve_icefall_settings(settings: dict[str, Any]) -> None:
    """Released runs recorded icefall's spellings without the settings that they stand for."""
    if settings.get("bucketing_sampler") is False:
        settings["num_buckets"] = 1
    if settings.get("input_strategy") == "OnTheFlyFeatures":
        settings["on_the_fly_feats"] = True


def format_1_audio(checksums: Sequence[Mapping[str, int]]) -> dict[str, str]:
    """An identity entry for the audio that runs of format 1 in this work folder trained on."""
    if not any(FORMAT_1_CHECKSUM in part for part in checksums):
        return {}
    return {_FORMAT_1_AUDIO: digest([p.get(FORMAT_1_CHECKSUM, p["now"]) for p in checksums])}


def with_training_audio(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's identity, with `format_1_audio` in place of a checksum that it lacks."""
    audio = {"the training audio": now[_FORMAT_1_AUDIO]} if _FORMAT_1_AUDIO in now else {}
    return {**audio, **stored}
