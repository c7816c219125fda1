"""A simulated CUDA device for a CPU build of torch, on which the GPU branches of the code run.

Its tensors are CPU tensors whose storage is marked. It raises where CUDA does, follows CUDA's
autocast, replays graphs, and runs out of memory. It shows no speed, no race between streams, no
real NCCL and no generated code: kernels run their plain versions, and torch.compile does nothing.

`install` changes torch for the rest of the process, and uses its private interfaces, so it is tied
to the version in requirements.txt. Child processes inherit the device. From a shell:

    tests/simulated_gpu/run ./run.sh --recipe fsdd
    SIMULATED_GPU='{"capability": [7, 5], "count": 2}' tests/simulated_gpu/run nunatak doctor
"""

import json
import os
from pathlib import Path


def environment(**card):
    """The variables that give a new process the device. `card` has fields of `device.Card`."""
    here = Path(__file__).parent
    path = [os.environ.get("PYTHONPATH"), str(here / "startup"), str(here.parent)]
    return {"SIMULATED_GPU": json.dumps(card), "PYTHONPATH": os.pathsep.join(filter(None, path))}


def install(**card):
    import torch._dynamo  # noqa: F401  It must see torch's own functions first.

    from simulated_gpu import autocast, device, nccl, operators, runtime, tensors

    os.environ.update(environment(**card))
    device.GPU.card = device.Card(**card)
    for part in (tensors, runtime, autocast, nccl, operators):
        part.install()
