"""icefall's Zipformer and Conformer from a checkout, with the training step of their recipes.

They need no k2. k2 computes each Swoosh activation in one kernel, so the stand-ins here are
compiled into one kernel each too. Otherwise icefall would look slower than it is.
"""

import functools
import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nunatak
from nunatak.data.batching.batch import Batch
from nunatak.data.batching.train_data import StepBatches
from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.models.base import Lengths
from nunatak.models.config import ModelConfig
from nunatak.models.encoders.base import AfterLayer
from nunatak.models.encoders.zipformer.config import PER_STACK, ZipformerConfig
from nunatak.models.layers import length_mask
from nunatak.tasks.asr.task import AsrTask
from nunatak.text.tokenizer import SOS_EOS, SPECIAL_SYMBOLS

ZIPFORMER_RECIPE = "egs/librispeech/ASR/zipformer"
ZIPFORMER_MODULES = ("encoder_interface", "scaling", "subsampling", "zipformer", "decoder", "optim")
CONFORMER_RECIPE = "egs/aishell/ASR/conformer_ctc"
CONFORMER_MODULES = ("label_smoothing", "subsampling", "transformer", "conformer")  # None needs k2.
LATE_STEP = 1_000_000  # By this step, the schedules of all regularisers have ended.
_SCHEDULE_STEPS = 20_000  # length of icefall's regulariser schedules


def _swoosh(x: Tensor, shift: float, offset: float) -> tuple[Tensor]:
    return (nn.functional.softplus(x - shift) - 0.08 * x - offset,)


def _swoosh_and_derivative(x: Tensor, shift: float, offset: float) -> tuple[Tensor, Tensor]:
    return _swoosh(x, shift, offset)[0], torch.sigmoid(x - shift) - 0.08


def _as_one_kernel(function: Callable[..., Any], *constants: float) -> Callable[..., Any]:
    """The kernel runs over the input's memory in order, so one compilation serves all shapes."""
    compiled = torch.compile(lambda flat: function(flat, *constants), dynamic=True)

    def call(x: Tensor) -> tuple[Tensor, ...]:
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        in_order = x.detach().permute(order)
        back = [order.index(axis) for axis in range(x.dim())]
        with torch.no_grad():
            results = compiled(in_order.flatten().detach())
        return tuple(each.view(in_order.shape).permute(back) for each in results)

    return call


class _WithDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Callable[[Tensor], tuple[Tensor, ...]]) -> Tensor:
        y, derivative = kernel(x)
        ctx.save_for_backward(derivative)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


def _k2_stand_in() -> SimpleNamespace:
    torch._dynamo.config.specialize_float = True
    torch._dynamo.config.recompile_limit = 64
    functions: dict[str, Callable[..., Any]] = {}
    for name, constants in (("swoosh_l", (4.0, 0.035)), ("swoosh_r", (1.0, 0.313261687))):
        forward = _as_one_kernel(_swoosh, *constants)
        both = _as_one_kernel(_swoosh_and_derivative, *constants)
        functions[name] = lambda x, both=both: _WithDerivative.apply(x, both)
        functions[f"{name}_forward"] = lambda x, forward=forward: forward(x)[0]
        functions[f"{name}_forward_and_deriv"] = both
    return SimpleNamespace(**functions)


@functools.cache
def import_zipformer(checkout: Path) -> dict[str, ModuleType]:
    """Run the checkout's modules, and return them by name."""
    sys.dont_write_bytecode = True  # The checkout is the user's, so nothing is written there.
    warnings.filterwarnings("ignore", category=FutureWarning)
    logging.getLogger().addHandler(logging.NullHandler())  # Its modules log to the root logger.
    autocast = functools.partial(torch.autocast, "cuda" if torch.cuda.is_available() else "cpu")
    stand_ins: dict[str, Any] = {"icefall.utils": SimpleNamespace(torch_autocast=autocast)}
    if not importlib.util.find_spec("k2"):
        stand_ins["k2"] = _k2_stand_in()
    sys.modules.update(stand_ins)
    for name in ZIPFORMER_MODULES:
        if not (path := checkout / ZIPFORMER_RECIPE / f"{name}.py").is_file():
            raise UserError(f"{path} is missing. Give the root of a checkout of icefall.")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    for name in stand_ins:
        del sys.modules[name]
    return {name: sys.modules[name] for name in ZIPFORMER_MODULES}


class IcefallZipformer(nunatak.Encoder):
    """icefall's front end and encoder, under the names that they have in its checkpoints."""

    Config = ZipformerConfig

    def __init__(self, config: ZipformerConfig, num_features: int, checkout: str) -> None:
        super().__init__(config, dim=max(config.encoder_dim))
        modules, self._checkout = import_zipformer(Path(checkout)), checkout
        schedule = modules["scaling"].ScheduledFloat((0.0, 0.3), (_SCHEDULE_STEPS, 0.1))
        self.encoder_embed = modules["subsampling"].Conv2dSubsampling(
            num_features,
            config.encoder_dim[0],
            layer2_channels=max(config.subsampling_channels // 4, 8),
            layer3_channels=config.subsampling_channels,
            dropout=schedule,
        )
        self.encoder = modules["zipformer"].Zipformer2(
            downsampling_factor=config.downsampling_factor,
            **{name: tuple(getattr(stack, name) for stack in config.stacks) for name in PER_STACK},
            pos_dim=config.pos_dim,
            dropout=schedule,
            warmup_batches=4000.0,
            causal=config.causal,
            chunk_size=config.chunk_size,
            left_context_frames=config.left_context_frames,
        )

    def settings(self) -> dict[str, Any]:
        return {"checkout": self._checkout}

    def set_batch_count(self, count: float) -> None:
        """icefall's schedules follow this number, which its train.py sets every ten steps."""
        for module in self.modules():
            if hasattr(module, "batch_count"):
                module.batch_count = count  # type: ignore[assignment]

    def follow_training(self, step: Tensor, step_seconds: float) -> None:
        """Its schedules run at the pace that --regularizer-steps and --ref-duration give ours."""
        reference = self.config.ref_duration
        steps = float(step) * (step_seconds / reference if reference else 1)
        self.set_batch_count(steps * _SCHEDULE_STEPS / max(self.config.regularizer_steps, 1))

    def output_lengths(self, lengths: Lengths) -> Lengths:
        return ((lengths - 7) // 2 + 1) // 2

    def forward(
        self, features: Tensor, lengths: Tensor, after_layer: AfterLayer | None = None
    ) -> tuple[Tensor, Tensor]:
        frames = features.size(1)
        x, inner_lengths = self.encoder_embed(features[:, : int(lengths.max())], lengths)
        is_padding = ~length_mask(inner_lengths, x.size(1))
        x, output_lengths = self.encoder(x.transpose(0, 1), inner_lengths, is_padding)
        missing = self.output_lengths(frames) - len(x)
        return nn.functional.pad(x.transpose(0, 1), (0, 0, 0, missing)), output_lengths


def _import_icefall(checkout: Path) -> dict[str, ModuleType]:
    sys.dont_write_bytecode = True  # The checkout is the user's, so nothing is written there.
    warnings.filterwarnings("ignore", "enable_nested_tensor|Support for mismatched")
    for name in CONFORMER_MODULES:
        spec = importlib.util.spec_from_file_location(
            name, checkout / CONFORMER_RECIPE / f"{name}.py"
        )
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return {name: sys.modules[name] for name in CONFORMER_MODULES}


class Icefall:
    """Its model and optimiser, with the settings and the read-backs of its train.py."""

    def __init__(self, checkout: Path, task: AsrTask, run: Run, bf16: bool) -> None:
        modules, config, device = _import_icefall(checkout), run[ModelConfig], run.group.device
        self.model = modules["conformer"].Conformer(
            num_features=task.features.width,
            num_classes=task.tokenizers[0].vocab_size,
            subsampling_factor=config.subsampling_factor,
            d_model=config.attention_dim,
            nhead=config.nhead,
            dim_feedforward=config.feedforward_dim,
            num_encoder_layers=config.num_encoder_layers,
            num_decoder_layers=config.num_decoder_layers if config.att_rate else 0,
            dropout=config.dropout,
            cnn_module_kernel=config.cnn_module_kernel,
            use_feat_batchnorm=True,
        )
        self.model.to(device)
        self._optimizer = modules["transformer"].Noam(
            self.model.parameters(), config.attention_dim, 5.0, 36_000, weight_decay=1e-5
        )
        self._device, self._bf16, self._att_rate = device, bf16, config.att_rate
        self.number_format = "bf16" if bf16 else "fp32"
        self._k2 = importlib.import_module("k2") if importlib.util.find_spec("k2") else None

    def forward(self, batch: Batch) -> Tensor:
        rows = len(batch.ids)
        frames, counts = batch.feature_lengths[:rows], batch.token_lengths[:rows]
        features = batch.features[:rows, : int(frames.max())].to(self._device)
        tokens = [row[:n] for row, n in zip(batch.tokens.tolist(), counts.tolist(), strict=False)]
        spans = {
            "sequence_idx": torch.arange(rows),
            "start_frame": frames * 0,
            "num_frames": frames,
        }
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
            log_probs, memory, mask = self.model(features, spans)
            losses = [(1 - self._att_rate) * self._ctc(log_probs.float(), frames // 4, tokens)]
            if self._att_rate:
                sos_eos = SPECIAL_SYMBOLS.index(SOS_EOS)
                attention = self.model.decoder_forward(memory, mask, tokens, sos_eos, sos_eos)
                losses.append(self._att_rate * attention)
        for loss in losses:
            loss.item()
        return torch.stack(losses).sum()

    def _ctc(self, log_probs: Tensor, lengths: Tensor, tokens: list[list[int]]) -> Tensor:
        if k2 := self._k2:
            order = lengths.argsort(descending=True)
            segments = torch.stack([order, order * 0, lengths[order]], dim=1).int()
            graphs = k2.ctc_graph([tokens[row] for row in order], device=self._device)
            scores = k2.DenseFsaVec(log_probs, segments, allow_truncate=3)
            return k2.ctc_loss(graphs, scores, output_beam=10, reduction="sum")
        flat = torch.tensor([token for row in tokens for token in row], device=self._device)
        lengths, counts = lengths.clamp(max=log_probs.size(1)), torch.tensor([*map(len, tokens)])
        return F.ctc_loss(log_probs.transpose(0, 1), flat, lengths, counts, 0, "sum", True)

    def step(self, step: StepBatches) -> Tensor:
        loss = self.forward(step.batches[0])
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
        self._optimizer.step()
        return loss.detach()


class IcefallWithZipformer:
    """Its Zipformer, CTC output and ScaledAdam, late in a run, when fewest regularisers act."""

    def __init__(self, checkout: Path, task: AsrTask, run: Run, bf16: bool) -> None:
        self._device, self._bf16 = run.group.device, bf16
        self.number_format = "bf16" if bf16 else "fp32"
        bins, vocab_size = task.features.width, task.tokenizers[0].vocab_size
        self._encoder = IcefallZipformer(run[ZipformerConfig], bins, str(checkout))
        self._encoder.set_batch_count(LATE_STEP)
        self._output = torch.nn.Sequential(
            torch.nn.Dropout(0.1), torch.nn.Linear(self._encoder.dim, vocab_size)
        )
        self.model: torch.nn.Module = torch.nn.ModuleList([self._encoder, self._output])
        self.model.to(self._device)
        self._optimizer = import_zipformer(checkout)["optim"].ScaledAdam(
            self.model.named_parameters(), lr=0.00045, clipping_scale=2.0
        )

    def forward(self, batch: Batch) -> Tensor:
        rows = len(batch.ids)
        frames, counts = batch.feature_lengths[:rows], batch.token_lengths[:rows]
        features = batch.features[:rows, : int(frames.max())].to(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
            hidden, lengths = self._encoder(features, frames.to(self._device))
            log_probs = self._output(hidden).float().log_softmax(dim=-1).transpose(0, 1)
        tokens = batch.tokens[:rows].to(self._device)
        loss = F.ctc_loss(log_probs, tokens, lengths.cpu(), counts, reduction="sum")
        loss.item()
        return loss

    def step(self, step: StepBatches) -> Tensor:
        loss = self.forward(step.batches[0])
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()
