"""LoRA (Hu et al., 2021): a frozen linear layer learns a low-rank update, `scale * B @ A`."""

from collections import Counter
from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.kernels.linear import Linear

_A, _B = "lora_a.weight", "lora_b.weight"
_PLAIN = (nn.Linear.forward, Linear.forward)  # An adapter would replace a subclass's own function.


class LoraLinear(nn.Linear):
    """A linear layer with an adapter. `add_adapters` makes one out of an `nn.Linear`."""

    is_compiled = False  # As with torch's own, one in an `nn.ModuleList` is too small to compile.
    base_weight: nn.Parameter  # (outputs, inputs), frozen
    lora_a: nn.Linear
    lora_b: nn.Linear
    scale: float

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The adapted weight, for a parent that reads it and never calls this layer."""
        return self.base_weight.addmm(self.lora_b.weight, self.lora_a.weight, alpha=self.scale)

    def forward(self, x: Tensor) -> Tensor:
        # Going through `weight` would compute the gradient of the whole matrix.
        update = self.lora_b(self.lora_a(x) * self.scale)
        return F.linear(x, self.base_weight, self.bias) + update


def _adapt(layer: nn.Linear, rank: int, scale: float) -> None:
    """Change the layer in place, since other modules may hold references to it."""
    layer.base_weight = layer.weight
    del layer.weight
    layer.__class__ = LoraLinear
    layer.lora_a = nn.Linear(layer.in_features, rank, bias=False)
    layer.lora_b = nn.Linear(rank, layer.out_features, bias=False)
    nn.init.zeros_(layer.lora_b.weight)  # So the model starts out unchanged.
    layer.scale = scale  # type: ignore[assignment]


def add_adapters(
    model: nn.Module, pretrained: Collection[str], rank: int, scale: float
) -> list[str]:
    """Freeze the `pretrained` parameters, and adapt the linear layers among them.

    A layer that is frozen already gets no adapter. Nor does one whose weight is tied, as merging
    would change its other use. Returns the adapted weights' new names in the state dict.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses, renamed = Counter(parameters.values()), []
    for name in pretrained:
        path, _, leaf = name.rpartition(".")
        layer, weight = model.get_submodule(path), parameters[name]
        is_adaptable = leaf == "weight" and weight.requires_grad and uses[weight] == 1
        if is_adaptable and isinstance(layer, nn.Linear) and type(layer).forward in _PLAIN:
            _adapt(layer, rank, scale)
            renamed.append(f"{path}.base_weight")
        weight.requires_grad_(False)
    return renamed


@torch.no_grad()
def merge_adapters(weights: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """The state dict of the plain model, from one that has adapters beside the original weights."""
    merged = dict(weights)
    for prefix in (name.removesuffix(_A) for name in weights if name.endswith(f".{_A}")):
        a, b, name = merged.pop(prefix + _A), merged.pop(prefix + _B), f"{prefix}weight"
        merged[name] = merged[name].to(b.dtype).addmm(b, a, alpha=scale)
    return merged
