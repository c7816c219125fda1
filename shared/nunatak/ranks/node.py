"""One node's launcher: a roll call of the nodes, then torchrun. `tools/launch_node.sh` runs it.

Usage: python -m nunatak.ranks.node NODE_RANK NUM_NODES RANKS_ON_NODE SCRIPT [FLAGS]
"""

import logging
import os
import sys

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from nunatak.config import Parser
from nunatak.dist import Placement, environment_number
from nunatak.errors import EXIT_UNFINISHED, UserError, report_errors
from nunatak.ranks.config import LaunchConfig
from nunatak.ranks.roll_call import roll_call


def main() -> int:
    node, nodes, ranks = (int(word) for word in sys.argv[1:4])
    script, *flags = sys.argv[4:]
    without_help = [word for word in flags if word not in ("-h", "--help")]
    given, _ = Parser([LaunchConfig], None).read_known(without_help)
    timeout = LaunchConfig(**given).dist_timeout
    address, port = os.environ["MASTER_ADDR"], environment_number("MASTER_PORT", 0)
    if os.environ.get("CUDA_VISIBLE_DEVICES") and (gpus := torch.cuda.device_count()) < ranks:
        raise UserError(
            f"GPUS names {ranks} GPUs, and torch sees {gpus} of them. Check the list, or use cpu:N."
        )
    # torchrun would wait 15 minutes for a missing node, and not say which. It shares this store.
    store = roll_call(Placement("torchrun", node, nodes, 0, address, port), timeout, "node")
    logging.disable(logging.ERROR)  # the ranks say what went wrong, and say it better
    layout = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
    layout += [f"--master-addr={address}", f"--master-port={port}"]
    try:
        torchrun.main([*layout, *["--module"] * (script == "nunatak"), script, *flags])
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
