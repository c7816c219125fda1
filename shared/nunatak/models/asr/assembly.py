"""Putting a recogniser together, from a recipe's encoder or from a checkpoint's description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nunatak.config import from_values
from nunatak.models.asr.model import AsrModel
from nunatak.models.base import CtcModel
from nunatak.models.config import HeadsConfig, ModelConfig
from nunatak.models.encoders.base import Encoder
from nunatak.models.encoders.registry import encoder_class
from nunatak.models.heads.inter_ctc import HierarchicalCtc
from nunatak.runtime.user_code import import_class, is_import_path, trusted_name


@dataclass(frozen=True)
class WholeModel:
    """Stands in for the encoder when `--model file.py:Class` names a model with its own outputs.

    Such a model cannot be built until the size of the vocabulary is known.
    """

    config: ModelConfig
    num_features: int
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> Any:
        return import_class(self.config.model, CtcModel)

    @property
    def needs_characters(self) -> bool:
        return self.kind.needs_characters


def count_inner_vocabularies(encoder: Encoder | WholeModel, heads: HeadsConfig, named: int) -> int:
    """How many inner layers need a tokenizer of their own, if the user has `named` so many."""
    if isinstance(encoder, WholeModel):
        return encoder.kind.inter_vocabularies(encoder.config)
    if heads.model == "hc_ctc":
        return len(HierarchicalCtc.choose_layers(heads, encoder, named))
    return 0


def attach_heads(
    encoder: Encoder | WholeModel, heads: HeadsConfig, vocab_sizes: Sequence[int]
) -> CtcModel:
    """`vocab_sizes` has the size of the final vocabulary, and then those of any inner ones."""
    if not isinstance(encoder, WholeModel):
        return AsrModel(encoder, heads, vocab_sizes)
    settings = dict(encoder.settings)
    if vocab_sizes[1:]:
        settings["inter_vocab_sizes"] = list(vocab_sizes[1:])
    return encoder.kind(encoder.config, encoder.num_features, vocab_sizes[0], **settings)


def rebuild_encoder(
    state: Mapping[str, Any], path: Path, recipe: Path | None
) -> Encoder | WholeModel:
    """The untrained encoder that the checkpoint `state`, read from `path`, describes."""
    num_features = state["features"]["num_mel_bins"]
    if "encoder" not in state:
        config = from_values(ModelConfig, state["model_config"])
        config = replace(config, model=trusted_name(config.model, path, recipe))
        return WholeModel(config, num_features, state["model_settings"])
    stored = state["encoder"]
    if is_import_path(stored["name"]):
        kind = import_class(trusted_name(stored["name"], path, recipe), Encoder)
    else:
        kind = encoder_class(stored["name"])
    return kind(from_values(kind.Config, stored["config"]), num_features, **stored["settings"])
