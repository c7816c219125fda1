"""The Triton kernels on a GPU: the checks that CI runs in the interpreter, and real graphs."""

import pytest
import torch
from torch.testing import assert_close

from nunatak.models.kernels.ctc import ctc_losses
from nunatak.models.kernels.depthwise import depthwise_convolution
from support import kernel_cases as cases

pytestmark = pytest.mark.real_gpu
DEVICE = "cuda"
ALL_CHECKS = cases.CHECKS | cases.LARGE_CHECKS


@pytest.mark.parametrize("name", ALL_CHECKS)
def test_kernels_match_float64(name):
    ALL_CHECKS[name](DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_operators_pass_opcheck(dtype):
    cases.opcheck(DEVICE, dtype)


def test_one_compilation_serves_all_shapes():
    cases.check_compiled(DEVICE, backend="inductor")


def test_the_same_input_gives_the_same_bits():
    """The interpreter runs one thread, so only a GPU can show a race between threads."""
    logits, tokens, *lengths = cases.ctc_problem(200, 90, 4300, [200] * 32, [90] * 32)
    problem = logits.bfloat16(), tokens % 7 * 600 + 1, *lengths
    convolution = cases.depthwise_problem(32, 200, 512, 31, torch.bfloat16)

    def results():
        return [
            *cases.ctc_results(ctc_losses, DEVICE, *problem),
            *cases.depthwise_results(depthwise_convolution, DEVICE, convolution, 15),
        ]

    first = results()
    cases.assert_ctc(first[:2], *problem)
    for _ in range(5):
        assert_close(results(), first, rtol=0, atol=0)


def test_logits_may_have_more_than_two_to_the_31_values():
    """The logits and their gradient take 9 GB together."""
    problem = cases.ctc_problem(500, 20, 4300, [500], [20], torch.bfloat16)
    logits, *rest = (x.to(DEVICE).repeat_interleave(1001, dim=0) for x in problem)
    assert logits[:-1].numel() > 2**31
    losses = ctc_losses(logits.requires_grad_(), *rest)
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    cases.assert_ctc((losses[-1:].detach().cpu(), gradient[-1:].cpu()), *problem)
