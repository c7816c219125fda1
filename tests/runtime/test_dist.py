import os
import resource

import pytest
import torch

from nunatak import dist
from nunatak.errors import UserError
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.ranks.launch import launch
from nunatak.runtime.ranks.process import raise_open_file_limit

SRUN = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_STEP_ID": "0"}


@pytest.fixture
def environment(monkeypatch):
    """Replaces the environment, which then has no PATH to scontrol either."""
    return lambda values: monkeypatch.setattr(os, "environ", {"PATH": "", **values})


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-08,11],x1", "gpu03"), ("a1,a2", "a1"), ("n[7,9]", "n7"), ("r[1-2]-ib", "r1-ib"),
     ("n[7,9]-ib", "n7-ib"), ("r[1-2]n[01-04]", "r1n01")],
)  # fmt: skip
def test_slurm_task_finds_its_place(environment, nodes, first):
    environment({**SRUN, "SLURM_STEP_NODELIST": nodes})
    placement = dist.find_placement()
    assert (placement.rank, placement.world_size, placement.local_rank) == (5, 8, 1)
    assert (dist.get_rank(), dist.get_world_size(), dist.get_local_rank()) == (5, 8, 1)
    assert placement.address == first


@pytest.mark.parametrize("shell", [{"ENVIRONMENT": "BATCH"}, {"SLURM_STEP_ID": "4294967290"}])
def test_a_jobs_own_shell_is_no_rank(environment, shell):
    environment({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", **shell})
    assert dist.find_placement() is None and dist.get_world_size() == 1


def test_torchrun_inside_slurm_wins_and_so_does_master_port(environment):
    environment({**SRUN, "RANK": "2", "WORLD_SIZE": "3", "MASTER_PORT": "77"})
    placement = dist.find_placement(port=88, local_rank=2)
    assert (placement.rank, placement.world_size, placement.local_rank) == (2, 3, 2)
    assert placement.port == 77


@pytest.mark.parametrize("rank", ["3", "one"])
def test_impossible_rank_is_refused(environment, rank):
    environment({"RANK": rank, "WORLD_SIZE": "3"})
    with pytest.raises(UserError, match="RANK"):
        dist.find_placement()


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="3 ranks on this node need 3 GPUs, and torch sees 2"):
        launch(print, LaunchConfig(world_size=3))
    with pytest.raises(UserError, match="torch sees 2"):
        dist.pick_device(dist.Placement(local_rank=2))
    assert dist.pick_device(dist.Placement(local_rank=2), "cpu").type == "cpu"


@pytest.mark.parametrize(
    ("capability", "training", "decoding"),
    [((9, 0), "bf16", "bf16"), ((7, 5), "fp16", "fp32"), ((6, 1), "fp32", "fp32")],
)
def test_gpu_gets_the_tuned_path_by_default(monkeypatch, capability, training, decoding):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    gpu, cpu, auto = torch.device("cuda", 0), torch.device("cpu"), PrecisionConfig()
    for precision, is_tuned in (("auto", True), ("fp32", False)):
        PrecisionConfig(precision).tune(gpu, few_shapes=is_tuned)
        assert torch.backends.cudnn.benchmark == torch.backends.cuda.matmul.allow_tf32 == is_tuned
        assert torch.backends.cuda.cudnn_sdp_enabled() == is_tuned
    assert (auto.for_training(gpu).format_on(gpu), auto.format_on(gpu)) == (training, decoding)
    assert auto.for_training(cpu).format_on(cpu) == "fp32"


def test_low_open_file_limit_is_raised():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        raise_open_file_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
