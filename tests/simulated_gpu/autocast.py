"""Gives the CPU's autocast the lists of operators that CUDA's has, read from torch's own header."""

import re
import warnings
from pathlib import Path

import torch

from simulated_gpu.device import Place, map_tensors, place_of, tensors_in

_LISTS = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_LIBRARY = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.
_start_autocast = torch.autocast.__init__


def _cuda_rules():
    """Map each operator, such as `sum.dim_IntList`, to the list that it is on."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    rules = {}
    for rule in _LISTS:
        macro = re.search(rf"#define AT_FORALL_{rule}\(_\)(.*?)\n\n", header, re.S)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro):
            rules[f"{name}.{overload}" if overload else name] = rule
    return rules


def _kernel(name, rule):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def cast_and_run(*args, **kwargs):
        dtype = torch.get_autocast_dtype("cpu") if rule == "LOWER_PRECISION_FP" else torch.float32

        def cast(tensor):
            is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
            return tensor.to(dtype) if is_eligible and place_of(tensor) != Place.HOST else tensor

        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            if rule != "PROMOTE" or any(t.dtype == torch.float32 for t in tensors_in(args)):
                args = map_tensors(cast, args)
            return operator(*args, **kwargs)

    return cast_and_run


def _start(self, device_type, *args, **kwargs):
    _start_autocast(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def install():
    rules = _cuda_rules()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU"):
            if name.startswith("aten::") and name.removeprefix("aten::") not in rules:
                _LIBRARY.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        for name, rule in rules.items():
            _LIBRARY.impl(name, _kernel(name, rule), "AutocastCPU")
    torch.autocast.__init__ = _start
