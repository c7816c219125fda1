"""Number formats and kernel choices for running a task."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from nunatak.config import option


@dataclass(frozen=True)
class PrecisionConfig:
    """Arithmetic."""

    precision: Literal["auto", "bf16", "fp32"] = option(
        "auto", "auto is bf16 with TF32 on GPUs that have them, and fp32 elsewhere", scope="run"
    )

    def uses_bf16(self, device: torch.device) -> bool:
        if self.precision != "auto":
            return self.precision == "bf16"
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8

    def tune(self, device: torch.device, *, few_shapes: bool) -> None:
        """Set torch's global switches. Timing convolution kernels pays only if shapes recur."""
        if device.type == "cuda":
            allow_tf32 = self.precision != "fp32"
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allow_tf32
            torch.backends.cudnn.benchmark = few_shapes

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.uses_bf16(device))
