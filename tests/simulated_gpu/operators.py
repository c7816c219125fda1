"""A dispatch mode that enforces CUDA's rules, marks the results, and records a capture."""

import functools

import torch
import torch.onnx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from simulated_gpu.device import GPU, Place, map_tensors, place_of, put, storage_of, tensors_in

# The host must read a value to finish these, or to learn the size of the result.
SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_ctc_loss"}
SYNCING |= {"_unique2", "unique_consecutive", "unique_dim", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}
ON_TENSOR_CORES = MATRIX_PRODUCTS | {"convolution", "convolution_backward"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_"}
NO_KERNEL |= {"_unsafe_view", "lift_fresh", "_has_compatible_shallow_copy_type"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@functools.cache
def _is_composite(operator):
    if operator._opname == "pad_sequence":  # Its parts fill a new tensor that has no place.
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)


def _check_copy(args, kwargs):
    target, source = map(place_of, args[:2])
    non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
    if Place.HOST in (target, source) and (GPU.capture or not non_blocking):
        GPU.sync("a copy between host and device")


def _check_indexing(indexed, indexes, values=None, *_):
    if place_of(indexed) is Place.HOST:
        raise RuntimeError("indices should be either on cpu or on the same device")
    if any(i.dtype == torch.bool or place_of(i) is Place.HOST for i in tensors_in(indexes)):
        GPU.sync("a boolean index, or one on the host")
    if values is not None and place_of(values) is Place.HOST and values.dim():
        raise RuntimeError("Expected all tensors to be on the same device (index_put)")


def _check_same_device(operator, inputs):
    """A host tensor is allowed only as a scalar that is read."""
    for position, tensor in enumerate(inputs):
        is_written = position == 0 and operator._schema.is_mutable
        if place_of(tensor) is Place.HOST and (tensor.dim() or is_written):
            places = [place_of(each).value for each in inputs[:6]]
            raise RuntimeError(f"Expected all tensors to be on the same device: {operator}{places}")
        if place_of(tensor) is Place.EITHER:
            put(tensor, Place.DEVICE)


def _check_fused_layout(name, args):
    for tensors in zip(*(a for a in args[:4] if isinstance(a, list) and a), strict=True):
        layouts = {
            (t.dtype, *(step for step, size in zip(t.stride(), t.shape, strict=True) if size != 1))
            for t in tensors
        }
        if len(layouts) > 1:
            raise RuntimeError(f"{name}: params, grads and state must have the same layout")


def _check(operator, args, kwargs, inputs):
    """Raise what CUDA would for an operator that has an input on the device."""
    name = operator._opname
    GPU.open_context()
    if name == "copy_":
        _check_copy(args, kwargs)
    elif name in INDEXING:
        _check_indexing(*args)
    elif name not in NO_KERNEL and not name.startswith("_ctc_loss"):  # It takes host lengths.
        _check_same_device(operator, inputs)
    if name in SYNCING or operator is torch.ops.aten.repeat_interleave.Tensor:
        GPU.sync(name)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in MATRIX_PRODUCTS and not (inputs[0].is_floating_point() or inputs[0].is_complex()):
        raise RuntimeError(f'"{name}_cuda" not implemented for {inputs[0].dtype}')
    if name.startswith("_fused_") and name.endswith("_"):
        _check_fused_layout(name, args)


def _as_on_tensor_cores(operator, *args, **kwargs):
    """They sum 16-bit values in fp32. Most CPUs are also far quicker that way."""
    dtype = args[0].dtype
    results = operator(*map_tensors(torch.Tensor.float, args), **kwargs)
    return map_tensors(lambda result: result.to(dtype), results)


def _written(operator, args, kwargs):
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    return tensors_in(given.get(a.name) for a in operator._schema.arguments if a.is_write)


class Rules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise torch wraps every call, which doubles its time.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as operators on this rank's shards.
        kwargs, name = kwargs or {}, operator._opname
        if not GPU.is_watched:
            return operator(*args, **kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        places = set(map(place_of, inputs))
        if Place.DEVICE in places and _is_composite(operator):  # inference_mode sends these whole.
            with self:
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.is_view or (Place.HOST in places and Place.DEVICE not in places):
            return operator(*args, **kwargs)
        place, kernel = Place.DEVICE if Place.DEVICE in places else Place.EITHER, operator
        if place is Place.DEVICE:
            _check(operator, args, kwargs, inputs)
            if name in ON_TENSOR_CORES and inputs[0].element_size() == 2:
                kernel = functools.partial(_as_on_tensor_cores, operator)
        with GPU.unwatched():
            graph = GPU.capture
            for tensor in _written(operator, args, kwargs) if graph else ():
                graph.keep_values(tensor)
            results = kernel(*args, **kwargs)
            old = {id(storage_of(t)) for t in inputs if t.layout == torch.strided}

            def is_new(tensor):
                return tensor.layout == torch.strided and id(storage_of(tensor)) not in old

            if graph:
                results = map_tensors(lambda t: graph.lend(t) if is_new(t) else t, results)
            new = {n: put(t, place) for n, t in enumerate(tensors_in([results])) if is_new(t)}
            if graph and name not in NO_KERNEL and torch.Tag.inplace_view not in operator.tags:
                graph.record(kernel, args, kwargs, new)
        return results


def _export(*args, export=torch.onnx.export, **kwargs):
    """torch's tracer cannot work through a dispatch mode."""
    with _disable_current_modes():
        return export(*args, **kwargs)


def _dropout(x, rate, training, dropout=torch._VF.dropout):
    """CUDA's takes one kernel, where the CPU's takes three."""
    is_fused = x.is_cuda and training and 0 < rate < 1
    return torch.native_dropout(x, rate, True)[0] if is_fused else dropout(x, rate, training)


def install():
    torch._VF.dropout = _dropout
    torch.onnx.export = _export
    Rules().__enter__()
