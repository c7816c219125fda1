"""Waits for all nodes, then starts this one's ranks with torchrun, for `tools/launch_node.sh`.

Usage: python -m nunatak.runtime.ranks.node NODE_RANK NUM_NODES RANKS_ON_NODE SCRIPT [FLAGS]
"""

import logging
import math
import os
import signal
import sys

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from nunatak.config import Parser
from nunatak.dist import LOOPBACK, Placement, environment_number
from nunatak.errors import EXIT_UNFINISHED, UserError, report_errors
from nunatak.runtime.gpus import gpu_problem
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.ranks.process import STOP_SIGNALS
from nunatak.runtime.ranks.roll_call import roll_call


def main() -> int:
    node, nodes, ranks = (int(word) for word in sys.argv[1:4])
    script, *flags = sys.argv[4:]
    without_help = [word for word in flags if word not in ("-h", "--help")]
    given, _ = Parser([LaunchConfig], None).read_known(without_help)
    timeout = LaunchConfig(**given).dist_timeout
    address = LOOPBACK if nodes == 1 else os.environ["MASTER_ADDR"]
    port = environment_number("MASTER_PORT", 0)
    if os.environ.get("CUDA_VISIBLE_DEVICES") and (gpus := torch.cuda.device_count()) < ranks:
        advice = gpu_problem(0) or "Check the list, or use cpu:N."
        raise UserError(f"GPUS names {ranks} GPUs, and torch sees {gpus} of them. {advice}")
    # torchrun would wait 15 minutes for a missing node, and not say which. It shares this store.
    place = Placement(
        "torchrun", node, nodes, address=address, port=port, on_one_machine=nodes == 1
    )
    store = roll_call(place, timeout, "node")
    logging.disable(logging.ERROR)  # The ranks say what went wrong, and they know more about it.
    # After a signal, torchrun gives the ranks only 30 s by default. They finish their step and then
    # save, and each of the two may take --dist-timeout. torch 2.11 has no flag for this.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(math.ceil(2 * timeout)))
    passed_on = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)
    arguments = [
        f"--nnodes={nodes}",
        f"--node-rank={node}",
        f"--nproc-per-node={ranks}",
        f"--master-addr={address}",
        f"--master-port={port}",
        f"--signals-to-handle={','.join(number.name for number in passed_on)}",
    ]
    if script == "nunatak":
        arguments.append("--module")
    try:
        torchrun.main([*arguments, script, *flags])
    except SignalException:
        return EXIT_UNFINISHED
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            print(f"error: rank {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
        return max(failure.exitcode, 1)
    finally:
        del store
    return 0


if __name__ == "__main__":
    with report_errors():
        sys.exit(main())
