"""The simulated GPU must catch each planted fault, or the tests on it show nothing."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as distributed

pytestmark = pytest.mark.simulated_gpu


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def fused_adam_on_another_layout(_):
    weight = torch.nn.Parameter(torch.ones(2, 3, device="cuda"))
    weight.grad = torch.ones(3, 2, device="cuda").T
    torch.optim.Adam([weight], fused=True).step()


FAULTS = {
    "same device: aten.add": lambda x: x + torch.arange(3),
    "same device: aten.cat": lambda x: torch.cat([x, torch.ones(2)]),
    "same device: aten.addmm": lambda x: torch.nn.Linear(3, 3)(x[None]),
    "indices should be": lambda x: torch.ones(3)[x.long()],
    "to numpy": lambda x: x.numpy(),
    "Use Tensor.cpu": np.asarray,
    "_local_scalar_dense": lambda x: captured(lambda: x.sum().item()),
    "tolist": lambda x: captured(x.tolist),
    "boolean index": lambda x: captured(lambda: x[x > 0]),
    "copies its number": lambda x: captured(lambda: x.__setitem__(x.long(), 1)),
    "host's data": lambda x: captured(lambda: torch.tensor([1.0], device="cuda")),
    "between host and device": lambda x: captured(lambda: x.copy_(torch.ones(3), True)),
    "type for generator": lambda x: torch.rand(3, device="cuda", generator=torch.Generator()),
    "more than one element": lambda x: torch.ones(1).expand(3).pin_memory(),
    "not implemented for torch.int64": lambda x: x.long() @ x.long(),
    "same layout": fused_adam_on_another_layout,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_planted_fault_raises(mode):
    for message, fault in FAULTS.items():
        with mode(), pytest.raises((RuntimeError, TypeError), match=message):
            fault(torch.ones(3, device="cuda"))


def test_nccl_takes_no_host_tensor_and_a_forked_process_no_device():
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_reduce(x := torch.ones(1, device="cuda"))
    with pytest.raises(RuntimeError, match="only dense CUDA"):
        distributed.all_reduce(torch.ones(1))
    if not (child := os.fork()):
        try:
            x + 1
        except RuntimeError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_autocast_follows_the_lists_of_cuda():
    x = torch.ones(3, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        half = x @ x[:, None]
        widened = [torch.nn.functional.softplus(half), half.softmax(0)]
        assert (half + half).dtype == half.dtype == torch.bfloat16
    assert {each.dtype for each in widened} == {torch.float32}


def test_a_capture_changes_nothing_and_a_replay_runs_no_python():
    x, step = torch.ones(3, device="cuda"), [1]
    graph = captured(lambda: x.add_(x * step[0]))
    assert x.tolist() == [1, 1, 1]
    step[0] = 5
    graph.replay(), graph.replay()
    assert x.tolist() == [4, 4, 4]


def test_an_lstm_replays_forward_and_backward():
    lstm, x = torch.nn.LSTM(3, 4).cuda(), torch.zeros(5, 2, 3, device="cuda")
    gradients = []

    def step():
        gradients.append(torch.autograd.grad(lstm(x)[0].sum(), lstm.weight_ih_l0)[0])

    graph = captured(step)
    x.normal_()
    graph.replay(), step()
    assert gradients[0].any() and torch.equal(*gradients)


@pytest.mark.simulated_gpu(memory=10_240)
def test_memory_runs_out_and_a_pool_keeps_what_it_took():
    def take(*kibibytes):
        for size in kibibytes:
            torch.empty(size * 256, device="cuda")

    take(10, 10)
    graph = captured(lambda: take(2, 3, 1))
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 5 * 1024)
    with pytest.raises(torch.OutOfMemoryError):
        take(6)
    del graph
    take(10)
