"""The number formats in which a model runs. torch is imported late, so that --help is quick."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from nunatak.config import option

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class PrecisionConfig:
    """Arithmetic."""

    precision: Literal["auto", "bf16", "fp32"] = option(
        "auto", "auto is bf16 with TF32 on GPUs that have them, and fp32 elsewhere.", scope="run"
    )

    def uses_bf16(self, device: "torch.device") -> bool:
        import torch

        if self.precision != "auto":
            return self.precision == "bf16"
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8

    def tune(self, device: "torch.device", *, few_shapes: bool) -> None:
        """Set torch's global switches. Timing convolution kernels pays only if shapes recur."""
        from torch import backends

        if device.type == "cuda":
            backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = self.precision != "fp32"
            backends.cudnn.benchmark = few_shapes

    def autocast(self, device: "torch.device") -> AbstractContextManager[Any]:
        import torch

        if not self.uses_bf16(device):
            return nullcontext()
        return torch.autocast(device.type, torch.bfloat16)


def without_autocast(device: "torch.device") -> AbstractContextManager[Any]:
    """Within this, each operation keeps the format of its inputs."""
    import torch

    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
