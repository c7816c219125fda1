"""wav2vec 2.0, HuBERT and WavLM, built by `transformers` from plain settings."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nunatak.errors import UserError
from nunatak.models.base import Lengths
from nunatak.models.encoders.base import Encoder
from nunatak.models.layers import FrozenBatchNorm, length_mask

# By model_type: those whose encoder honours the padding mask.
ARCHITECTURES = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}
# All that is taken from a config. Other keys could make transformers fetch and run kernels.
NETWORK_KEYS = """
    model_type hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act
    hidden_dropout activation_dropout attention_dropout layer_norm_eps feat_proj_dropout
    feat_proj_layer_norm feat_extract_norm feat_extract_activation conv_dim conv_stride conv_kernel
    conv_bias num_conv_pos_embeddings num_conv_pos_embedding_groups do_stable_layer_norm
    adapter_attn_dim num_buckets max_bucket_distance conv_pos_batch_norm
""".split()  # noqa: SIM905


class _PositionNorm(FrozenBatchNorm):
    """HuBERT's `conv_pos_batch_norm`, on (batch, dim, frames). Padding is zero, and stays so."""

    def forward(self, x: Tensor) -> Tensor:
        is_real = x.abs().amax(dim=1, keepdim=True) > 0
        return super().forward(x.transpose(1, 2)).transpose(1, 2) * is_real


def build_network(settings: dict[str, Any]) -> Any:
    """Build the network with its weights left unset, since a checkpoint always fills them."""
    try:
        import transformers
    except ImportError:
        raise UserError("a Hugging Face model needs: pip install transformers") from None
    name = ARCHITECTURES[settings["model_type"]]
    known = {key: settings[key] for key in NETWORK_KEYS[1:] if key in settings}
    # A dropped layer would get no gradient, and transformers' masks ignore our seeds.
    config = getattr(transformers, f"{name}Config")(**known, layerdrop=0.0, mask_time_prob=0.0)
    build = getattr(transformers, f"{name}Model")
    with torch.device("meta"):
        network = build(config)
        if getattr(network.encoder.pos_conv_embed, "batch_norm", None):
            network.encoder.pos_conv_embed.batch_norm = _PositionNorm(config.hidden_size)
    return network.to_empty(device="cpu")


@dataclass(frozen=True)
class HuggingFaceConfig:
    """These encoders have no flags, since their sizes come with their weights."""


class HuggingFaceEncoder(Encoder):
    """wav2vec 2.0, HuBERT or WavLM. Its input is `Waveform` rows."""

    Config = HuggingFaceConfig

    def __init__(
        self,
        config: HuggingFaceConfig,
        num_features: int,
        network: dict[str, Any],
        normalizes: bool,
        frame_shift: int,  # samples per input frame
    ) -> None:
        built = build_network(network)
        super().__init__(config, dim=built.config.hidden_size)
        self._network, self._normalizes, self._shift = network, normalizes, frame_shift
        self.feature_extractor = built.feature_extractor
        self.feature_extractor._freeze_parameters()  # as in the paper's fine-tuning
        self.feature_extractor.runs_per_row = self.feature_extractor.is_front_end = True
        self.feature_projection, self.encoder = built.feature_projection, built.encoder
        self._reach, self._stride = 1, 1  # of an output frame, in samples
        for kernel, stride in zip(built.config.conv_kernel, built.config.conv_stride, strict=True):
            self._reach += (kernel - 1) * self._stride
            self._stride *= stride

    def settings(self) -> dict[str, Any]:
        return {
            "network": self._network,
            "normalizes": self._normalizes,
            "frame_shift": self._shift,
        }

    def output_lengths(self, lengths: Lengths) -> Lengths:
        # From the fewest samples that the frames can hold. With the usual strides this is exact.
        spare = lengths * self._shift - self._shift // 2 - self._reach
        return spare * (spare > 0) // self._stride + 1

    def _front_end(self, samples: Tensor) -> Tensor:
        """Map (batch, samples) to (batch, frames, channels). It cannot take padding."""
        if self._normalizes:
            samples = samples - samples.mean(dim=1, keepdim=True)
            samples = samples / (samples.square().mean(dim=1, keepdim=True) + 1e-7).sqrt()
        return self.feature_extractor(samples).transpose(1, 2)

    def _encode(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.feature_projection(x)
        return self.encoder(x[0] if isinstance(x, tuple) else x, attention_mask=mask)[0]

    def unpadded(self, samples: Tensor) -> Tensor:
        """The hidden states for (batch, samples) in which all rows have the full length."""
        return self._encode(self._front_end(samples), None)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        shift, rows = self._shift, []
        for row, length in zip(features, lengths.tolist(), strict=True):
            last = row[length - 1]
            samples = torch.cat([row[: length - 1, :shift].flatten(), last[: int(last[-1])]])
            missing = max(self._reach, length * shift - shift // 2) - len(samples)
            frames = self._front_end(F.pad(samples, (0, max(0, missing)))[None])[0]
            rows.append(frames[: self.output_lengths(length)])
        x = pad_sequence(rows, batch_first=True)
        x = F.pad(x, (0, 0, 0, self.output_lengths(features.size(1)) - x.size(1)))
        lengths = self.output_lengths(lengths)
        return self._encode(x, length_mask(lengths, x.size(1))), lengths
