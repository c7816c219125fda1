"""torch.cuda: the card's properties, its streams, and its memory statistics."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from simulated_gpu import graphs
from simulated_gpu.device import GPU


class Stream:
    """All work is done at once, so no stream ever waits for another."""

    def __init__(self, device=None, priority=0):
        self.device = GPU.device

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return event or Event()

    def is_capturing(self):
        return GPU.capture is not None


def _nothing(*_, **__):
    pass


class Event:
    record = wait = synchronize = _nothing


def _set_device(device):
    GPU.index = device if isinstance(device, int) else device.index or 0
    GPU.open_context()


def _properties(device=None):
    major, minor = GPU.card.capability
    return SimpleNamespace(
        name=f"Simulated sm_{major}{minor}",
        major=major,
        minor=minor,
        total_memory=GPU.card.memory,
        uuid=f"simulated-{GPU.index}",
    )


def _set_sync_debug_mode(mode):
    GPU.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def install():
    memory = GPU.memory
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: GPU.card.count,
        current_device=lambda: GPU.index,
        set_device=_set_device,
        get_device_properties=_properties,
        get_device_capability=lambda device=None: tuple(GPU.card.capability),
        get_device_name=lambda device=None: _properties().name,
        get_arch_list=lambda: ["sm_60", "sm_70", "sm_75", "sm_80", "sm_90"],
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=_nothing,
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        stream=lambda stream: nullcontext(),
        synchronize=_nothing,
        get_sync_debug_mode=lambda: GPU.sync_debug_mode,
        set_sync_debug_mode=_set_sync_debug_mode,
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
        graph_pool_handle=memory.new_pool,
        is_current_stream_capturing=lambda: GPU.capture is not None,
        empty_cache=_nothing,
        memory_allocated=lambda device=None: memory.allocated,
        memory_reserved=lambda device=None: memory.reserved,
        max_memory_allocated=lambda device=None: memory.peak,
        reset_peak_memory_stats=lambda device=None: setattr(memory, "peak", memory.allocated),
    )
    vars(torch.accelerator).update(
        is_available=lambda: True, current_device_index=lambda: GPU.index, set_device_index=_nothing
    )
    torch.compile = lambda function, **_: function
    os.register_at_fork(after_in_child=lambda: setattr(GPU, "was_forked", GPU.has_context))
