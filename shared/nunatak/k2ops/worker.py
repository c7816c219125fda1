"""Serves a K2Decoder on standard input and output: `python worker.py`.

A message is a line of JSON, followed by the raw bytes of the tensors that the line describes.
The worker's first message says that it is ready. Then each request gets one reply.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any

import torch
from torch import Tensor

_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.int32)}


def send(pipe: Any, message: dict[str, Any]) -> None:
    """Write a message whose values are JSON values, or tensors of float32 or int32."""
    tensors = {k: v.cpu().contiguous() for k, v in message.items() if isinstance(v, Tensor)}
    plain = {k: v for k, v in message.items() if k not in tensors}
    layouts = {k: [str(v.dtype), list(v.shape)] for k, v in tensors.items()}
    pipe.write(json.dumps([plain, layouts]).encode() + b"\n")
    for tensor in tensors.values():
        pipe.write(_memory(tensor))
    pipe.flush()


def receive(pipe: Any) -> dict[str, Any]:
    """Return the next message. Raise EOFError if the other side has gone."""
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    message, layouts = json.loads(line)
    for name, (dtype, shape) in layouts.items():
        message[name] = torch.empty(shape, dtype=_DTYPES[dtype])
        memory = _memory(message[name])
        if pipe.readinto(memory) != len(memory):
            raise EOFError
    return message


def _memory(tensor: Tensor) -> Any:
    """View a contiguous tensor's bytes without numpy, which k2's environment may lack."""
    size = tensor.numel() * tensor.element_size()
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


def _exit_with(parent: int) -> None:
    # The end of input is not enough: processes that the parent forked keep the pipe open.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What k2 prints must not land among the replies.
    decoder = importlib.import_module("search").K2Decoder()  # That file lies beside this script.
    send(replies, {"result": "ready"})
    while True:
        try:
            request = receive(sys.stdin.buffer)
        except EOFError:
            return
        send(replies, {"result": getattr(decoder, request.pop("method"))(**request)})


if __name__ == "__main__":
    _serve()
