"""The contract of a family of pretrained models. `registry` finds a checkpoint's family."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.audio.features import Features
from nunatak.errors import UserError
from nunatak.models.config import HeadsConfig
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.make import TrainingText, named_tokenizer
from nunatak.text.words import has_unspaced

State = dict[str, Any]  # The content of a checkpoint.
Values = Mapping[str, Any]  # Options, by name.
# Maps a model and unpadded (batch, samples) to its `hidden` and `log_probs`, traceably for ONNX.
EncodeSamples = Callable[[Any, Tensor], Mapping[str, Tensor]]

MAX_FINE_TUNING_LR = 5e-4  # A config's learning rate above this is meant for training from scratch.
_SMALL_VOCABULARY = 100


class Family:
    """What is particular to one kind of pretrained model. The defaults fit our own checkpoints."""

    features: type[Features] = FeatureConfig
    model_types: tuple[str, ...] = ()  # The Hugging Face `model_type`s that `convert` reads.
    changeable = frozenset({"dropout", "att_rate"})  # Model options that fine-tuning may change.
    # A family sets this if sherpa-onnx cannot compute its features. Its ONNX then takes samples.
    encode_samples: EncodeSamples | None = None

    def convert(self, folder: Path, config: dict[str, Any]) -> State:
        """A checkpoint under our weight names, from a Hugging Face folder and its config.json."""
        raise NotImplementedError

    def to_huggingface(self, task: Any, folder: Path) -> None:
        """The inverse of `convert`: write an `AsrTask` into an empty folder."""
        raise UserError(
            "transformers has no class for this model. --format huggingface is for one that began "
            "as a Hugging Face model and kept its head. Use --format onnx or safetensors."
        )

    def encoder_alone(self, state: State) -> State:
        """The checkpoint without its heads, for --init-modules encoder."""
        names = (name for name in state["model"] if name.startswith("encoder."))
        weights = {name.removeprefix("encoder."): state["model"][name] for name in names}
        kept = {key: state[key] for key in ("encoder", "features")}
        return {"task": "encoder", **kept, "model": weights}

    def tuning_defaults(self, state: State, values: Values, flags: Values) -> dict[str, Any]:
        """Values that replace the config's in fine-tuning. Flags still win, unless refused here."""
        return {}

    def default_tokenizer(self, old: Tokenizer | None, text: TrainingText) -> Tokenizer | None:
        """The tokenizer for fine-tuning, or None for stage 2's. `old` is the checkpoint's.

        New heads get a vocabulary small enough to learn from an hour of speech.
        """
        if old:
            return None
        characters = "".join(text.characters)
        is_alphabet = len(characters) <= _SMALL_VOCABULARY // 2 and not has_unspaced(characters)
        return named_tokenizer(str(_SMALL_VOCABULARY) if is_alphabet else "char", text)


def encoder_state(
    name: str, config: Any, settings: Values, features: Features, weights: Mapping[str, Tensor]
) -> State:
    """The checkpoint of an encoder without heads, which only --init-from can use."""
    encoder = {"name": name, "config": asdict(config), "settings": settings}
    return {"task": "encoder", "encoder": encoder, "features": features.state(), "model": weights}


def with_heads(state: State, heads: HeadsConfig, tokenizer: Tokenizer) -> State:
    """Complete an `encoder_state` whose weights are those of a whole `AsrModel`."""
    return state | {
        "task": "ctc",
        "model_config": asdict(heads),
        "tokenizer": tokenizer.state(),
        "metric": "wer" if tokenizer.has_words else "cer",
    }


def lacks_heads(state: Values) -> bool:
    return state.get("task") == "encoder"
