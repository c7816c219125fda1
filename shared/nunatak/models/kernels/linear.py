"""A linear layer that decodes through oneDNN on AMD's AVX-512 CPUs.

torch gives float32 products to MKL, which runs at half of oneDNN's speed on those.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

_USES_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
_MIN_PRODUCTS = 2**25  # Below this, building a kernel for a new shape costs more than it saves.


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if (
            _USES_ONEDNN
            and torch.is_inference_mode_enabled()  # The operator has no gradient or ONNX export.
            and x.device.type == "cpu"
            and x.numel() * self.out_features >= _MIN_PRODUCTS
            and not torch.is_autocast_enabled("cpu")
        ):
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return super().forward(x)
