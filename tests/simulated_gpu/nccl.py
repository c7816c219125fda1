"""gloo stands in for NCCL, and refuses what NCCL refuses."""

import torch.distributed as distributed

from simulated_gpu.device import GPU, is_on_device

_init_process_group = distributed.init_process_group


def _checked(collective):
    def run(tensor, *args, group=None, **kwargs):
        if group is None and GPU.capture:
            raise RuntimeError("a collective inside a capture")
        if group is None and not (is_on_device(tensor) and tensor.is_contiguous()):
            raise RuntimeError("NCCL takes only dense CUDA tensors")
        return collective(tensor, *args, group=group, **kwargs)

    return run


def _init(backend=None, **options):
    if backend == "nccl":
        distributed.all_reduce = _checked(distributed.all_reduce)
        distributed.broadcast = _checked(distributed.broadcast)
    _init_process_group("gloo", **options)


def install():
    distributed.init_process_group = _init
