"""A linear layer that decodes through oneDNN on AVX-512 CPUs.

torch gives float32 products to MKL, which runs at half of oneDNN's speed on AMD's processors.
"""

import torch
from torch import Tensor, nn

_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_MIN_PRODUCTS = 2**25  # Below this, building a kernel for a new shape costs more than it saves.


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if (
            torch.is_inference_mode_enabled()  # The operator has no gradient and no ONNX export.
            and _HAS_ONEDNN
            and x.device.type == "cpu"
            and x.numel() * self.out_features >= _MIN_PRODUCTS
            and not torch.is_autocast_enabled("cpu")
        ):
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return super().forward(x)
