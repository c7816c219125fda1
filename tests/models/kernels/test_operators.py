"""The operators' plain CPU versions, and their use by autograd, the compiler and graphs."""

import sys

import pytest
import torch
from torch.testing import assert_close

from helpers import run
from nunatak.models.kernels.ctc import ctc_losses
from nunatak.models.kernels.depthwise import depthwise_convolution
from support import kernel_cases as cases

ALL_CHECKS = cases.CHECKS | cases.LARGE_CHECKS


@pytest.mark.parametrize("name", ALL_CHECKS)
def test_plain_versions_match_float64(name):
    ALL_CHECKS[name]("cpu")


@pytest.mark.slow
def test_operators_pass_opcheck():
    cases.opcheck("cpu", torch.bfloat16)


def test_a_step_runs_on_the_meta_device():
    inputs = cases.step_inputs("meta")
    losses, *gradients = cases.take_step(*inputs)
    assert (losses.shape, losses.dtype) == ((3,), torch.float32)
    assert [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in inputs[:3]]


def test_one_compilation_serves_all_shapes():
    cases.check_compiled("cpu", backend="aot_eager")


def test_frozen_parameters_leave_the_gradient_of_x_as_it_is():
    problem = x, weight, bias, y_gradient = cases.depthwise_problem(2, 6, 4, 3)
    wanted = cases.depthwise_results(depthwise_convolution, "cpu", problem, 2)[1]
    depthwise_convolution(x.requires_grad_(), weight[:, 0, 0], bias, 2).backward(y_gradient)
    assert_close(x.grad, wanted)


def test_shapes_that_would_lead_a_kernel_astray_are_refused():
    x, weight, bias, tokens, lengths, token_lengths = cases.step_inputs("cpu")
    with pytest.raises(ValueError, match=r"but got \[\(3, 12, 6\), \(3, 4\), \(2,\), \(3,\)\]"):
        ctc_losses(x, tokens, lengths[:2], token_lengths)
    with pytest.raises(ValueError, match=r"but got \[\(3, 12, 6\), \(5, 5\), \(6,\)\]"):
        depthwise_convolution(x, weight[:5], bias, 2)
    with pytest.raises(ValueError, match="5 frames cannot have 5 on its left"):
        depthwise_convolution(x, weight, bias, 5)


@pytest.mark.slow
def test_the_operators_work_without_triton():
    code = """
import sys
sys.modules["triton"] = None  # Importing it now fails, as if it were not installed.
import torch
from nunatak.models.kernels.ctc import ctc_losses
from nunatak.models.kernels.depthwise import depthwise_convolution
x, one = torch.zeros(1, 1, 2, requires_grad=True), torch.tensor([1])
y = depthwise_convolution(x, torch.ones(2, 1), torch.zeros(2), 0)
ctc_losses(y, one[None], one, one).backward()
print(x.grad.tolist())
"""
    assert "[[[0.5, -0.5]]]" in run(sys.executable, "-c", code)
