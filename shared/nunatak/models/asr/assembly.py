"""Building an ASR model, from a recipe's encoder or from a checkpoint's description."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from nunatak.config import from_values
from nunatak.errors import UserError
from nunatak.models.asr.model import AsrModel
from nunatak.models.base import CtcModel, SpeechModel
from nunatak.models.config import HeadsConfig, ModelConfig
from nunatak.models.encoders.base import Encoder
from nunatak.models.encoders.registry import encoder_class
from nunatak.models.heads.attention import AttentionHead
from nunatak.models.heads.base import Head
from nunatak.models.heads.config import LossConfig
from nunatak.models.heads.ctc import CtcHead
from nunatak.models.heads.inter_ctc import HierarchicalCtc
from nunatak.models.heads.transducer import Transducer
from nunatak.runtime.user_code import class_path, import_class, is_import_path, trusted_name
from nunatak.text.tokenizer import NO_TOKEN, Tokenizer

OwnHeads = Mapping[Any, Any]  # A recipe's subclasses of `Head`, each with its config.


class SkipInit(TorchFunctionMode):
    """Leaves the parameters of new modules unset, for weights that a checkpoint is about to fill.

    A large model then builds at once, and its memory is not touched. Unlike on the meta device,
    buffers that no checkpoint holds still get their values.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_init = getattr(func, "__module__", None) == "torch.nn.init"
        if is_init and isinstance(kwargs.get("tensor"), nn.Parameter):
            return kwargs["tensor"]
        return func(*args, **kwargs)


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

    def build(self, tokenizers: Sequence[Tokenizer]) -> SpeechModel:
        size, *inner = (tokenizer.vocab_size for tokenizer in tokenizers)
        settings = {**self.settings, "inter_vocab_sizes": inner} if inner else self.settings
        return self.kind(self.config, self.num_features, size, **settings)


def count_inner_vocabularies(encoder: Encoder | WholeModel, heads: HeadsConfig, named: int) -> int:
    """The number of intermediate tokenizers. `named` is the number that the flags name."""
    if isinstance(encoder, WholeModel):
        return encoder.kind.inter_vocabularies(encoder.config)
    if heads.model == "hc_ctc":
        return len(HierarchicalCtc.choose_layers(heads, encoder, named))
    return 0


def attach_heads(
    encoder: Encoder | WholeModel,
    config: HeadsConfig,
    tokenizers: Sequence[Tokenizer],
    loss: LossConfig,
    own_heads: OwnHeads,
) -> SpeechModel:
    """Build the model. `tokenizers` has the final tokenizer, then any intermediate ones."""
    tokenizer, blank_ids = tokenizers[0], [each.blank_id for each in tokenizers]
    if (config.has_ctc or config.use_transducer) and NO_TOKEN in blank_ids:
        raise UserError("CTC and RNN-T need a blank, and the tokenizer has none. Use another one.")
    if isinstance(encoder, WholeModel):
        if own_heads or not config.has_ctc:
            raise UserError(
                f"--model {config.model} brings its own CTC output, so its heads cannot change. "
                "Write it as an encoder: docs/changing-a-recipe.md."
            )
        decoder_head: Callable[..., Head] = AttentionHead
        model = encoder.build(tokenizers)
    else:
        model, decoder_head = AsrModel(encoder, config, tokenizers), encoder.decoder_head
        for kind, own_config in own_heads.items():
            model.add_head(kind(own_config, encoder.dim, tokenizer))
        if config.use_transducer:
            model.add_head(
                Transducer(
                    config, encoder.dim, tokenizer, loss, has_balancers=encoder.has_balancers
                )
            )
    att_rate = 0.0 if model.decoder is None else config.att_rate
    if config.has_ctc:
        scale = loss.ctc_loss_scale if config.use_transducer else 1 - att_rate
        model.add_head(CtcHead(loss, blank_ids, scale, model.inter_weight))
    if model.decoder is not None:
        weight = att_rate if model.heads else 1.0
        model.add_head(decoder_head(loss, model.decoder, tokenizer, weight))
    if not any(head.has_search for head in model.heads.values()):
        raise UserError(
            "--use-ctc false leaves the model without an output. Give --use-ctc true, "
            "--use-transducer true or --att-rate 1."
        )
    return model


def describe_heads(own_heads: OwnHeads) -> list[dict[str, Any]]:
    return [{"name": class_path(kind), "config": asdict(c)} for kind, c in own_heads.items()]


def rebuild_heads(state: Mapping[str, Any], path: Path, recipe: Path | None) -> OwnHeads:
    """The inverse of `describe_heads`, for the checkpoint `state` that was read from `path`."""
    own_heads = {}
    for stored in state.get("own_heads", ()):
        kind = import_class(trusted_name(stored["name"], path, recipe), Head)
        own_heads[kind] = from_values(kind.Config, stored["config"])
    return own_heads


def rebuild_encoder(
    state: Mapping[str, Any], path: Path, recipe: Path | None
) -> Encoder | WholeModel:
    """The encoder that the checkpoint `state`, read from `path`, describes, with no weights yet."""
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
    with SkipInit():
        return kind(from_values(kind.Config, stored["config"]), num_features, **stored["settings"])
