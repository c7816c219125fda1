"""icefall's models with their optimisers, as its train.py steps them, for benchmark_train.py."""

import importlib.util
import sys
import warnings
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from icefall_zipformer import IcefallZipformer, import_zipformer
from torch import Tensor

from nunatak.data.batching.batch import Batch
from nunatak.data.batching.train_data import StepBatches
from nunatak.data.run import Run
from nunatak.models.config import ModelConfig
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.tasks.base import Task
from nunatak.text.tokenizer import SOS_EOS_ID

ICEFALL_RECIPE = "egs/aishell/ASR/conformer_ctc"
ICEFALL_MODULES = ("label_smoothing", "subsampling", "transformer", "conformer")  # None needs k2.
LATE_STEP = 1_000_000  # By this step, the schedules of all regularisers have ended.


def _import_icefall(checkout: Path) -> dict[str, ModuleType]:
    sys.dont_write_bytecode = True  # The checkout is the user's, so nothing is written there.
    warnings.filterwarnings("ignore", "enable_nested_tensor|Support for mismatched")
    for name in ICEFALL_MODULES:
        spec = importlib.util.spec_from_file_location(
            name, checkout / ICEFALL_RECIPE / f"{name}.py"
        )
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return {name: sys.modules[name] for name in ICEFALL_MODULES}


class Icefall:
    """Its model and optimiser, with the settings and the read-backs of its train.py."""

    def __init__(self, checkout: Path, task: Task, run: Run, bf16: bool) -> None:
        modules, config, device = _import_icefall(checkout), run[ModelConfig], run.group.device
        self.model = modules["conformer"].Conformer(
            num_features=task.features.num_mel_bins,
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
                attention = self.model.decoder_forward(memory, mask, tokens, SOS_EOS_ID, SOS_EOS_ID)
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

    def __init__(self, checkout: Path, task: Task, run: Run, bf16: bool) -> None:
        self._device, self._bf16 = run.group.device, bf16
        self.number_format = "bf16" if bf16 else "fp32"
        bins, vocab_size = task.features.num_mel_bins, task.tokenizers[0].vocab_size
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
