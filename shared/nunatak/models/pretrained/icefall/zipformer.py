"""From a state dict of icefall's zipformer recipe to our Zipformer's sizes and weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.config import from_values
from nunatak.errors import UserError
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.zipformer.config import TRAINING_ONLY, ZipformerConfig
from nunatak.models.pretrained.family import Family, State, Values, encoder_state
from nunatak.models.pretrained.icefall.config import ImportConfig

Weights = Mapping[str, Tensor]

_USUAL_HEAD_DIMS = {"query_head_dim": 32, "value_head_dim": 12, "pos_head_dim": 4}
_USUAL_ATT_RATE = 0.9  # All of icefall's published attention decoders were trained with this.
_TAIL_FRAMES = 15  # icefall's decode.py pads a causal model's input by 0.3 s.
# Each pattern is replaced in turn, in every name.
_RENAMINGS = {
    r"^encoder_embed\.conv\.0": "encoder.subsampling.first",
    r"^encoder_embed\.conv\.4": "encoder.subsampling.second",
    r"^encoder_embed\.conv\.7": "encoder.subsampling.third",
    r"^encoder_embed\.out_norm": "encoder.subsampling.norm",
    r"^encoder_embed\.out": "encoder.subsampling.project",
    r"^encoder_embed": "encoder.subsampling",
    r"^encoder\.encoders\.(\d+)(\.encoder)?": r"encoder.stacks.\1",
    r"downsample(_output)?\.bias": "downsample.logits",
    r"(layers\.\d+)\.bypass_scale": r"\1.unused_scale",
    r"bypass_scale": "scale",
    r"out_combiner": "bypass",
    r"bypass_mid": "middle_bypass",
    r"self_attn_weights": "attention_weights",
    r"linear_pos": "project_distance",
    r"self_attn1": "first_attention",
    r"self_attn2": "second_attention",
    r"nonlin_attention": "nonlinear_attention",
    r"feed_forward1": "feed_forward_in",
    r"feed_forward2": "feed_forward_middle",
    r"feed_forward3": "feed_forward_out",
    r"conv_module1": "first_convolution",
    r"conv_module2": "second_convolution",
    r"depthwise_conv": "depthwise",
    r"chunkwise_conv_scale": "edge_scales",
    r"chunkwise_conv": "within_chunk",
    r"causal_conv": "causal",
    r"in_proj|pointwise_conv1": "project_in",
    r"out_proj|pointwise_conv2": "project_out",
    r"^ctc_output\.1": "output",
    r"^decoder\.embedding": "transducer.embedding",
    r"^decoder\.conv": "transducer.mix_context",
    r"^joiner\.encoder_proj": "transducer.project_frames",
    r"^joiner\.decoder_proj": "transducer.project_context",
    r"^joiner\.output_linear": "transducer.output",
    r"^simple_am_proj": "transducer.simple_frames",
    r"^simple_lm_proj": "transducer.simple_context",
    r"^attention_decoder\.decoder": "decoder",
    r"^decoder\.embed\.": "decoder.embedding.",
    r"output_layer": "output",
    r"norm_self_attn": "self_attention.norm",
    r"norm_src_attn": "cross_attention.norm",
    r"self_attn": "self_attention",
    r"src_attn": "cross_attention",
    r"linear_q": "project_query",
    r"linear_k": "project_key",
    r"linear_v": "project_value",
    r"feed_forward\.3": "feed_forward.4",
    r"feed_forward\.0": "feed_forward.1",
    r"norm_ff": "feed_forward.0",
}


def is_zipformer(theirs: Weights) -> bool:
    return "encoder_embed.convnext.depthwise_conv.weight" in theirs


def convert_weights(theirs: Weights) -> dict[str, Tensor]:
    """Rename and reshape the weights. A name that is not known is left for the load to report."""
    ours = {}
    for name, tensor in theirs.items():
        for pattern, replacement in _RENAMINGS.items():
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor.flatten(1) if re.search(r"convnext\.project.*weight", name) else tensor
    # icefall flattens the front end's output by channel and then by bin, and we the other way.
    name, channels = (
        "encoder.subsampling.project.weight",
        len(ours["encoder.subsampling.third.bias"]),
    )
    ours[name] = ours[name].unflatten(1, (channels, -1)).transpose(1, 2).flatten(1)
    return ours


def _count(weights: Weights, prefix: str) -> int:
    """The number of numbered modules, such as layers, whose names begin with `prefix`."""
    return len(
        {name[len(prefix) :].partition(".")[0] for name in weights if name.startswith(prefix)}
    )


def _numbers(value: Any) -> tuple[int, ...]:
    """icefall keeps a list of sizes as the text of its flag."""
    return tuple(int(word) for word in str(value).split(",")) if value else ()


def _head_sizes(weights: Weights, layer: str, heads: int | None) -> dict[str, int] | None:
    """The weights show only products of the heads' number and widths.

    Without `heads`, the number is taken that gives icefall's usual value to two of the widths.
    """
    positions = len(weights[f"{layer}.attention_weights.project_distance.weight"])
    products = {
        "query_head_dim": (len(weights[f"{layer}.attention_weights.project_in.bias"]) - positions)
        // 2,
        "value_head_dim": len(weights[f"{layer}.first_attention.project_in.bias"]),
        "pos_head_dim": positions,
    }
    for count in [heads] if heads else range(1, positions + 1):
        dims = {name: product // count for name, product in products.items()}
        divides = all(product % count == 0 for product in products.values())
        if divides and (heads or len(dims.items() & _USUAL_HEAD_DIMS.items()) >= 2):
            return dims | {"num_heads": count}
    return None


def _stack_sizes(weights: Weights, stack: str, heads: int | None, path: Path) -> dict[str, int]:
    layer = f"{stack}.layers.0"
    head_sizes = _head_sizes(weights, layer, heads)
    if head_sizes is None:
        raise UserError(
            f"{path}: its weights {'do not fit' if heads else 'do not show'} the number of heads. "
            "Give the --num-heads that it was trained with."
        )
    depthwise = f"{layer}.first_convolution.depthwise"
    kernel = weights.get(f"{depthwise}.edge_scales")
    return head_sizes | {
        "downsampling_factor": len(weights.get(f"{stack}.downsample.logits", [1])),
        "num_encoder_layers": _count(weights, f"{stack}.layers."),
        "encoder_dim": len(weights[f"{layer}.bypass.scale"]),
        "feedforward_dim": len(weights[f"{layer}.feed_forward_middle.project_in.bias"]),
        "cnn_module_kernel": (weights[f"{depthwise}.weight"] if kernel is None else kernel).size(2),
    }


def read_sizes(
    weights: Weights, training: Mapping[str, Any], flags: ImportConfig, path: Path
) -> ZipformerConfig:
    """`weights` have our names. `training` has icefall's flags, unless the file was exported."""
    count = _count(weights, "encoder.stacks.")
    heads = flags.num_heads or _numbers(training.get("num_heads")) or (None,)
    if len(heads) not in (1, count):
        raise UserError(f"{path} has {count} stacks. Give --num-heads one value, or one for each.")
    stacks = [
        _stack_sizes(weights, f"encoder.stacks.{index}", heads[index % len(heads)], path)
        for index in range(count)
    ]
    sizes: dict[str, Any] = {name: tuple(stack[name] for stack in stacks) for name in stacks[0]}
    sizes["causal"] = any(name.endswith("edge_scales") for name in weights)
    sizes["tail_frames"] = _TAIL_FRAMES if flags.tail_frames is None else flags.tail_frames
    sizes["train_on_tail"] = False
    if flags.tail_frames and not sizes["causal"]:
        raise UserError(f"{path} is not causal, so --tail-frames does not apply. Leave it out.")
    sizes["subsampling_channels"] = len(weights["encoder.subsampling.third.bias"])
    distances = weights["encoder.stacks.0.layers.0.attention_weights.project_distance.weight"]
    sizes["pos_dim"] = distances.size(1)

    # These matter to training alone, and the weights do not show them.
    unmasked = tuple(min(dim, max(sizes["encoder_dim"][0], 256)) for dim in sizes["encoder_dim"])
    sizes["encoder_unmasked_dim"] = _numbers(training.get("encoder_unmasked_dim")) or unmasked
    for name in ("chunk_size", "left_context_frames") if sizes["causal"] else ():
        sizes[name] = _numbers(training.get(name)) or getattr(ZipformerConfig, name)

    if "decoder.output.weight" in weights:
        layer, name = "decoder.layers.0", "attention_decoder_num_heads"
        sizes |= {
            "attention_decoder_dim": weights["decoder.output.weight"].size(1),
            "attention_decoder_attention_dim": len(
                weights[f"{layer}.self_attention.project_key.bias"]
            ),
            "attention_decoder_feedforward_dim": len(weights[f"{layer}.feed_forward.1.bias"]),
            name: getattr(flags, name) or int(training.get(name, getattr(ZipformerConfig, name))),
        }
    return from_values(ZipformerConfig, sizes)


def _transducer_options(weights: Weights) -> dict[str, Any]:
    joiner_dim, decoder_dim = weights["transducer.project_context.weight"].shape
    mixing = weights.get("transducer.mix_context.weight")
    return {
        "use_transducer": True,
        "use_ctc": "output.bias" in weights,
        "decoder_dim": decoder_dim,
        "joiner_dim": joiner_dim,
        "context_size": 1 if mixing is None else mixing.size(2),
    }


def import_zipformer(
    state: State, path: Path, features: FeatureConfig, flags: ImportConfig
) -> tuple[State, HeadsConfig]:
    try:
        weights = convert_weights(state["model"])
        config = read_sizes(weights, state, flags, path)
        has_transducer = "transducer.output.bias" in weights
        heads = _transducer_options(weights) if has_transducer else {}
        weights["transducer.output.bias" if has_transducer else "output.bias"]
        decoder_layers = _count(weights, "decoder.layers.")
        rate = float(state.get("attention_decoder_loss_scale", _USUAL_ATT_RATE))
    except (KeyError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(
            f"{path} is not a whole model of icefall's zipformer recipe ({error} is missing or "
            "wrong). Use an unedited epoch-N.pt or pretrained.pt."
        ) from None
    if decoder_layers and heads.get("use_ctc", True):
        heads |= {"att_rate": min(rate, 0.99), "num_decoder_layers": decoder_layers}
    else:  # The attention decoder only rescores CTC's n-best lists, so it goes with CTC.
        weights = {name: t for name, t in weights.items() if not name.startswith("decoder.")}
    # icefall's Zipformer does not normalise its features.
    weights["encoder.feature_norm.mean"] = torch.zeros(features.width)
    weights["encoder.feature_norm.std"] = torch.ones(features.width)
    return encoder_state("zipformer", config, {}, features, weights), HeadsConfig(**heads)


class ZipformerFamily(Family):
    """Zipformers, trained here or imported from icefall."""

    changeable = Family.changeable | TRAINING_ONLY

    def tuning_defaults(self, state: State, values: Values, flags: Values) -> dict[str, Any]:
        # A trained model needs no strong early regularisation. Balancers follow the config.
        return {"regularizer_steps": 0, "balancers": values["balancers"]}
