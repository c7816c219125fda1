"""The functions of torch that name a device, or that take a tensor's values to the host."""

import torch
from torch import Tensor

from simulated_gpu.device import GPU, Place, is_on_device, place_of, put, tensors_in

Base = torch._C.TensorBase  # It keeps torch's own versions of the methods that are replaced here.
_FROM_SIZES = ["zeros", "ones", "empty", "full", "rand", "randn"]
_OTHER_FACTORIES = ["arange", "randint", "randperm", "linspace", "eye", "scalar_tensor"]
_OTHER_FACTORIES += ["hann_window", "hamming_window", "empty_strided"]
_deepcopy, _group_by_device = Tensor.__deepcopy__, torch._C._group_tensors_by_device_and_dtype


def _place_named(device):
    """Return None for a device that the simulation leaves alone, such as meta."""
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return Place(kind) if kind in ("cuda", "cpu") else None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        with GPU.unwatched():
            return put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, gradient):
        with GPU.unwatched():
            return put(gradient.clone(), ctx.origin), None


def to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    place = place_of(tensor) if device is None else _place_named(device)
    if place is None or tensor.is_meta:
        return Base.to(tensor, *args, copy=copy, **kwargs)
    if place_of(tensor) is Place.EITHER:
        put(tensor, place)
    elif place is not place_of(tensor):
        GPU.open_context()
        if GPU.capture or not non_blocking:
            GPU.sync("a copy between host and device")
        tensor, copy = _Move.apply(tensor, place), False
    layout = layout or torch.preserve_format
    return Base.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout)


def _factory(make, *, takes_data=False, is_like=False):
    """Wrap a function with a `device` argument. With `is_like`, a tensor gives its default."""

    def make_on_device(*args, **kwargs):
        model = (
            args[0] if (is_like or takes_data) and args and isinstance(args[0], Tensor) else None
        )
        if (device := kwargs.get("device")) is None:
            place = Place.HOST if model is None else place_of(model)
        elif place := _place_named(device):
            kwargs["device"] = "cpu"
        if place is None or not GPU.is_watched:
            return make(*args, **kwargs)
        if model is not None and not is_like:
            return to(make(*args, **kwargs), "cpu" if place is Place.HOST else "cuda")
        if place is Place.DEVICE:
            GPU.open_context()
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if takes_data:
                GPU.sync("a tensor from the host's data")
        made = make(*args, **kwargs)
        if place is Place.HOST and GPU.capture:
            GPU.capture.forget_result(made)
        return made if made.is_meta or made.layout != torch.strided else put(made, place)

    return make_on_device


def pin_memory(tensor):
    if is_on_device(tensor):
        raise RuntimeError("cannot pin 'torch.cuda.FloatTensor'")
    with GPU.unwatched():  # As in torch, this fails if the tensor overlaps itself.
        return Base.new_empty_strided(tensor, tensor.shape, tensor.stride()).copy_(tensor)


def numpy(tensor, *, force=False):
    if is_on_device(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()")
    with torch._C._DisableTorchDispatch():
        return Base.numpy(tensor, force=force)


def tolist(tensor):
    if is_on_device(tensor):
        GPU.sync("tolist")
    with torch._C._DisableTorchDispatch():
        return Base.tolist(tensor)


def setitem(tensor, index, value):
    if is_on_device(tensor) and not isinstance(value, Tensor):
        if any(each.dtype != torch.bool for each in tensors_in([index])):
            GPU.sync("index_put_ copies its number from the host")
        value = Base.new_full(tensor, (), value)
    return Base.__setitem__(tensor, index, value)


def deepcopy(tensor, memo):
    place = place_of(tensor)
    with GPU.unwatched():
        copied = _deepcopy(put(tensor, Place.HOST), memo)
    put(tensor, place)
    return put(copied, place)


def group_by_device(lists, with_indices=False):
    """torch's optimisers sort their tensors with this."""
    groups = {}
    for device in (GPU.device, torch.device("cpu")):
        if rows := [row for row, tensor in enumerate(lists[0]) if tensor.device == device]:
            chosen = [[each[row] for row in rows] if each else [] for each in lists]
            for (_, dtype), (found, indexes) in _group_by_device(chosen, with_indices).items():
                groups[device, dtype] = found, [rows[index] for index in indexes]
    return groups


def install():
    Tensor.device = property(lambda t: GPU.device if is_on_device(t) else Base.device.__get__(t))
    Tensor.is_cuda = property(is_on_device)
    Tensor.is_cpu = property(lambda t: not is_on_device(t) and Base.is_cpu.__get__(t))
    Tensor.to, Tensor.cpu = to, lambda t: to(t, "cpu")
    Tensor.cuda = lambda t, device=None: to(t, "cuda")
    Tensor.pin_memory, Tensor.record_stream = pin_memory, lambda tensor, stream: None
    Tensor.numpy, Tensor.tolist = numpy, tolist
    Tensor.__setitem__, Tensor.__deepcopy__ = setitem, deepcopy
    torch._C._group_tensors_by_device_and_dtype = group_by_device
    for name in _FROM_SIZES + _OTHER_FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in _FROM_SIZES:
        setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), is_like=True))
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _factory(getattr(torch, name), takes_data=True))
    for name in ("new_zeros", "new_ones", "new_empty", "new_full"):
        setattr(Tensor, name, _factory(getattr(Base, name), is_like=True))
    Tensor.new_tensor = _factory(Base.new_tensor, takes_data=True, is_like=True)
