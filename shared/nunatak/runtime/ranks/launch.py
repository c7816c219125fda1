"""Runs a function on every rank: in this process, by spawning, or under torchrun or srun."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import connection, resource_tracker
from typing import Any

import torch
import torch.distributed as distributed
import torch.multiprocessing as mp

from nunatak import dist
from nunatak.errors import EXIT_UNFINISHED, UserError, report_errors
from nunatak.logs import log_to_terminal
from nunatak.runtime.ranks import process
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.ranks.group import Group
from nunatak.runtime.ranks.roll_call import roll_call
from nunatak.runtime.ranks.watchdog import Watchdog

logger = logging.getLogger(__name__)

Work = Callable[[Group], int]  # returns the exit status
BACKEND_EXTRA_SECONDS = 25  # The watchdog, which can name a rank, must fire before the back end.
SURVIVOR_GRACE_SECONDS = 8


def launch(work: Work, config: LaunchConfig, *, stops_cleanly: bool = False) -> int:
    """Return the exit status. With `stops_cleanly`, a signal only sets `Group.stop_requested`."""
    process.raise_open_file_limit()
    placement = dist.find_placement(config.master_port, config.local_rank)
    if placement is None and config.use_multi_node:
        raise UserError(
            "--use-multi-node true needs torchrun or srun, and RANK and WORLD_SIZE are not set. "
            "Start each node with tools/launch_node.sh, or use --world-size on one machine."
        )
    if placement is None and config.world_size > 1:
        return _spawn(work, config, stops_cleanly)
    alone = dist.Placement(local_rank=config.local_rank or 0)
    return _run_rank(placement or alone, work, config, stops_cleanly)


def _run_rank(
    placement: dist.Placement, work: Work, config: LaunchConfig, stops_cleanly: bool
) -> int:
    log_to_terminal(logging.INFO if placement.rank == 0 else logging.WARNING)
    is_alone = placement.world_size == 1
    if not is_alone and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # torchrun does this, and sums must round alike without it.
    store = distributed.HashStore() if is_alone else roll_call(placement, config.dist_timeout)
    watchdog = Watchdog(store, placement, config.dist_timeout)
    try:
        device = dist.pick_device(placement, config.device)
        timeout = config.dist_timeout + BACKEND_EXTRA_SECONDS
        with watchdog.watch("connecting to the other ranks", meets_peers=True):
            if not is_alone:
                dist.init_group(placement, device, store, timeout)
            group = Group(placement, device, watchdog, timeout)
        if stops_cleanly:
            for number in process.STOP_SIGNALS:
                signal.signal(number, lambda *_: setattr(group, "stop_requested", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, process.STOP_SIGNALS)
        status = work(group)
        group.barrier()
    except Exception as error:
        if not is_alone:
            watchdog.fail(error)
        raise
    finally:
        watchdog.close()
    group.barrier()  # The store may go only when no watchdog is left to miss it.
    dist.cleanup_dist()
    return status


def _spawned(rank: int, parent_id: int, placement: dist.Placement, *arguments: Any) -> None:
    process.die_with_parent(parent_id)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(placement.world_size))
    with report_errors():
        sys.exit(_run_rank(replace(placement, rank=rank, local_rank=rank), *arguments))


def _spawn(work: Work, config: LaunchConfig, stops_cleanly: bool) -> int:
    dist.check_gpu_count(config.world_size, config.device)
    log_to_terminal()
    port = dist.environment_number("MASTER_PORT", config.master_port or 0)
    placement = dist.Placement(
        launcher="spawn", world_size=config.world_size, port=port, on_one_machine=True
    )
    try:
        store = dist.open_store(placement, config.dist_timeout)
    except UserError:
        store = dist.open_store(replace(placement, port=0), config.dist_timeout)
        logger.warning("Port %d is in use, so the rendezvous is on port %d.", port, store.port)
    placement = replace(placement, port=store.port, launcher_has_store=True)
    resource_tracker.ensure_running()  # Starting it later would unblock the signals held below.
    with process.stop_signals_held():
        arguments = (os.getpid(), placement, work, config, stops_cleanly)
        ranks = mp.spawn(_spawned, arguments, config.world_size, join=False).processes

        def forward(*_: object) -> None:
            for rank in ranks:
                rank.terminate()

        for number in process.STOP_SIGNALS:
            signal.signal(number, forward)
    return _wait(ranks)


def _wait(ranks: list[Any]) -> int:
    """Return the run's exit status. Once a rank has failed, the others get a few seconds to end."""
    deadline = None
    running = dict(enumerate(ranks))
    while running and (deadline is None or time.monotonic() < deadline):
        connection.wait([rank.sentinel for rank in running.values()], timeout=0.2)
        for number in [n for n, rank in running.items() if rank.exitcode is not None]:
            status = running.pop(number).exitcode
            if status < 0:
                logger.error("rank %d was ended by %s.", number, signal.Signals(-status).name)
            if status not in (0, EXIT_UNFINISHED):
                deadline = deadline or time.monotonic() + SURVIVOR_GRACE_SECONDS
    for rank in running.values():  # These are frozen, or wait for a rank that is.
        rank.kill()
        rank.join()
    return 1 if deadline else max(rank.exitcode for rank in ranks)
