"""From the state dict of icefall's conformer_ctc to IcefallConformer's config and weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from nunatak.audio.fbank import FeatureConfig
from nunatak.errors import UserError
from nunatak.models.config import ConformerConfig, HeadsConfig
from nunatak.models.pretrained.family import State, encoder_state
from nunatak.models.pretrained.icefall.config import ImportConfig
from nunatak.runtime.migrations.checkpoints import split_weight_name

_DEFAULT_ATT_RATE = 0.7  # icefall's default, for exported files, which hold no settings.
_OUTER = {
    "feat_batchnorm": "feature_norm",
    "encoder_embed.conv.0": "subsampling.first",
    "encoder_embed.conv.2": "subsampling.second",
    "encoder_embed.out": "subsampling.project",
    "after_norm": "norm",
    "encoder_output_layer.1": "output",
    "decoder_embed": "decoder.embedding",
    "decoder_output_layer": "decoder.output",
}
_ENCODER_LAYER = {
    "norm_ff_macaron": "feed_forward_in.0",
    "feed_forward_macaron.0": "feed_forward_in.1",
    "feed_forward_macaron.3": "feed_forward_in.3",
    "norm_mha": "attention.norm",
    "self_attn.in_proj": "attention.project_in",
    "self_attn.linear_pos": "attention.project_distance",
    "self_attn.pos_bias_u": "attention.content_bias",
    "self_attn.pos_bias_v": "attention.distance_bias",
    "self_attn.out_proj": "attention.project_out",
    "norm_conv": "convolution.norm",
    "conv_module.pointwise_conv1": "convolution.project_in",
    "conv_module.depthwise_conv": "convolution.depthwise",
    "conv_module.norm": "convolution.depthwise_norm",
    "conv_module.pointwise_conv2": "convolution.project_out",
    "norm_ff": "feed_forward_out.0",
    "feed_forward.0": "feed_forward_out.1",
    "feed_forward.3": "feed_forward_out.3",
    "norm_final": "norm",
}
_DECODER_LAYER = {
    "norm1": "norm",
    "self_attn.in_proj": "project_in",
    "self_attn.out_proj": "project_out",
    "norm2": "cross_attention.norm",
    "src_attn.in_proj": "cross_attention.project_query",  # It also holds project_memory.
    "src_attn.out_proj": "cross_attention.project_out",
    "norm3": "feed_forward.0",
    "linear1": "feed_forward.1",
    "linear2": "feed_forward.3",
}


def _our_name(name: str) -> str:
    """A name that is not known stays as it is, for the strict load to report."""
    prefix, rest, table = "", name.replace("in_proj_", "in_proj."), _OUTER
    if match := re.fullmatch(r"(encoder|decoder)\.(layers\.\d+\.)(.+)", rest):
        is_encoder = match[1] == "encoder"
        prefix, rest = match[2] if is_encoder else f"decoder.{match[2]}", match[3]
        table = _ENCODER_LAYER if is_encoder else _DECODER_LAYER
    module, _, tensor = rest.rpartition(".")
    if module in table:
        return f"{prefix}{table[module]}.{tensor}"
    return prefix + table[rest] if rest in table else name


def convert_weights(theirs: Mapping[str, Tensor], *, with_decoder: bool) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in theirs.items():
        if name.endswith("num_batches_tracked") or (name[:7] == "decoder" and not with_decoder):
            continue
        if "src_attn.in_proj" in name:
            memory_name = _our_name(name).replace("project_query", "project_memory")
            tensor, ours[memory_name] = (t.clone() for t in tensor.tensor_split([len(tensor) // 3]))
        is_pointwise = "pointwise" in name and tensor.ndim == 3
        ours[_our_name(name)] = tensor[:, :, 0] if is_pointwise else tensor
    return {split_weight_name(name): tensor for name, tensor in ours.items()}


def read_shape(
    theirs: Mapping[str, Tensor], training: Mapping[str, Any]
) -> tuple[ConformerConfig, HeadsConfig, dict[str, Any]]:
    """Return the two configs and the encoder's settings. Another model raises KeyError."""

    def count(kind: str) -> int:
        return len({name.split(".")[2] for name in theirs if name.startswith(f"{kind}.layers.")})

    heads, head_dim = theirs["encoder.layers.0.self_attn.pos_bias_u"].shape
    att_rate = float(training.get("att_rate", _DEFAULT_ATT_RATE)) if count("decoder") else 0.0
    config = ConformerConfig(
        attention_dim=heads * head_dim,
        nhead=heads,
        feedforward_dim=len(theirs["encoder.layers.0.feed_forward.0.weight"]),
        num_encoder_layers=count("encoder"),
        cnn_module_kernel=theirs["encoder.layers.0.conv_module.depthwise_conv.weight"].size(2),
    )
    heads_config = HeadsConfig(
        model="icefall_conformer",
        nhead=heads,
        feedforward_dim=config.feedforward_dim,
        att_rate=min(att_rate, 0.99),
        num_decoder_layers=count("decoder"),
    )
    scale = None
    if "feat_batchnorm.weight" not in theirs:  # Its setting is then False, or a factor.
        scale = float(training.get("use_feat_batchnorm") or 1.0)
    has_norm = "encoder.layers.0.conv_module.norm.weight" in theirs
    return config, heads_config, {"feature_scale": scale, "has_convolution_norm": has_norm}


def import_conformer(
    state: State, path: Path, features: FeatureConfig, flags: ImportConfig
) -> tuple[State, HeadsConfig]:
    theirs, feature_scale = state["model"], flags.feature_scale
    if feature_scale:
        state["use_feat_batchnorm"] = feature_scale
    try:
        config, heads, settings = read_shape(theirs, state)
        theirs["encoder_output_layer.1.bias"], theirs["encoder_embed.conv.0.weight"]
    except (KeyError, ValueError, IndexError) as error:
        raise UserError(
            f"{path} is not of icefall's conformer_ctc with its default front end ({error} is "
            "missing), nor of its zipformer recipe. Models of its other recipes cannot be imported."
        ) from None
    if settings["feature_scale"] is None and feature_scale:
        raise UserError(f"{path} normalises its features. Leave out --feature-scale.")
    if settings["feature_scale"] is not None and "use_feat_batchnorm" not in state:
        raise UserError(f"{path} does not say how it scales features. Give --feature-scale, or 1.")
    weights = convert_weights(theirs, with_decoder=heads.has_decoder)
    return encoder_state("icefall_conformer", config, settings, features, weights), heads
