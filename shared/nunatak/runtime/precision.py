"""Mixed precision. torch is imported late, so that --help is quick."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from nunatak.config import option

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class PrecisionConfig:
    """Precision."""

    precision: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto",
        "Compute precision. auto is bf16 on Ampere or newer, fp16 for training on a V100 or T4, "
        "and else fp32.",
        scope="run",
    )

    def format_on(self, device: "torch.device") -> str:
        """The precision, with `auto` resolved."""
        if self.precision != "auto":
            return self.precision
        return "bf16" if _generation(device) >= 8 else "fp32"

    def for_training(self, device: "torch.device") -> "PrecisionConfig":
        """`auto` picks fp16 only for training, where loss scaling detects overflow."""
        is_fp16 = self.precision == "auto" and _generation(device) == 7
        return PrecisionConfig("fp16") if is_fp16 else self

    def tune(self, device: "torch.device", *, few_shapes: bool) -> None:
        """Set torch's global switches.

        For each new shape, cuDNN times its convolutions and builds a plan for its attention. That
        costs more than a batch, so it pays only if shapes recur.
        """
        from torch import backends

        if device.type == "cuda":
            backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = self.precision != "fp32"
            backends.cudnn.benchmark = few_shapes
            backends.cuda.enable_cudnn_sdp(few_shapes)

    def autocast_dtype(self, device: "torch.device") -> "torch.dtype | None":
        import torch

        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.format_on(device))

    def autocast(self, device: "torch.device") -> AbstractContextManager[Any]:
        import torch

        dtype = self.autocast_dtype(device)
        return torch.autocast(device.type, dtype) if dtype else nullcontext()


def _generation(device: "torch.device") -> int:
    """The major compute capability: 7 has tensor cores for fp16, and 8 also for bf16."""
    import torch

    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def without_autocast(device: "torch.device") -> AbstractContextManager[Any]:
    """Disable autocast, so that each operation keeps the dtype of its inputs."""
    import torch

    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
