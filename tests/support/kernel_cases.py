"""Checks of the kernels against float64, each a function of the device.

The same checks run on the plain CPU versions, in Triton's interpreter, and on a GPU.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nunatak.models.kernels import ctc, depthwise, transducer
from nunatak.models.kernels.ctc import ctc_losses
from nunatak.models.kernels.depthwise import depthwise_convolution

# Each operator, and the function that it calls on a GPU.
TRITON_VERSIONS = {
    ctc.ctc_forward: ctc.forward_with_triton,
    ctc.ctc_backward: ctc.backward_with_triton,
    transducer.sum_paths: transducer.sum_paths_with_triton,
    depthwise.depthwise_forward: depthwise.forward_with_triton,
    depthwise.parameter_gradients: depthwise.gradients_with_triton,
}
# Relative and absolute tolerance of a result that is stored in each dtype.
TOLERANCES = {
    torch.float32: {"rtol": 1e-5, "atol": 2e-5},
    torch.bfloat16: {"rtol": 2**-7, "atol": 2e-5},
    torch.float16: {"rtol": 2**-10, "atol": 2e-5},
}


def ctc_problem(frames, width, vocabulary, lengths, token_lengths, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    lengths, token_lengths = torch.tensor(lengths), torch.tensor(token_lengths)
    logits = 3 * torch.randn(len(lengths), frames, vocabulary)
    tokens = torch.randint(1, vocabulary, (len(lengths), width))
    tokens[torch.arange(width) >= token_lengths[:, None]] = 0
    return logits.to(dtype), tokens, lengths, token_lengths


def torch_ctc(logits, tokens, lengths, token_lengths, **options):
    log_probs = logits.log_softmax(dim=2).transpose(0, 1)
    return F.ctc_loss(log_probs, tokens, lengths, token_lengths, reduction="none", **options)


def ctc_results(function, device, logits, *rest):
    """The losses, and the gradient of a sum that gives each row a different weight."""
    logits = logits.detach().to(device).requires_grad_()
    losses = function(logits, *(x.to(device) for x in rest))
    weights = torch.linspace(1, -0.5, len(losses), device=device, dtype=losses.dtype)
    return losses.detach().cpu(), torch.autograd.grad(losses, logits, weights)[0].cpu()


def assert_ctc(results, logits, *rest):
    losses, gradient = results
    assert (losses.dtype, gradient.dtype) == (torch.float32, logits.dtype)
    assert_close(losses.double(), torch_ctc(logits.double(), *rest), rtol=1e-6, atol=1e-5)
    _, wanted = ctc_results(partial(torch_ctc, zero_infinity=True), "cpu", logits.double(), *rest)
    assert_close(gradient.double(), wanted, **TOLERANCES[logits.dtype])
    is_padding = torch.arange(logits.size(1)) >= rest[1][:, None]
    assert not gradient[is_padding | losses.isinf()[:, None]].any()


def ctc_matches(device, **sizes):
    problem = ctc_problem(**sizes)
    assert_ctc(ctc_results(ctc_losses, device, *problem), *problem)


def ctc_of_random_shapes(device):
    for seed in range(6):
        torch.manual_seed(seed)
        frames, width, vocabulary = torch.randint(2, 14, (3,)).tolist()
        lengths = torch.randint(1, frames + 1, (2,)).tolist()
        token_lengths = torch.randint(0, width // 2 + 1, (2,)).tolist()
        problem = ctc_problem(frames, width, vocabulary, lengths, token_lengths, seed=seed)
        assert_ctc(ctc_results(ctc_losses, device, *problem), *problem)


def ctc_needs_a_blank_between_repeats(device):
    logits, tokens, *lengths = ctc_problem(6, 3, 4, [5, 4, 3, 2], [3, 3, 3, 3])
    tokens[:] = torch.tensor([[2, 2, 2], [2, 2, 2], [2, 3, 2], [2, 3, 2]])
    results = ctc_results(ctc_losses, device, logits, tokens, *lengths)
    assert results[0].isposinf().tolist() == [False, True, False, True]
    assert_ctc(results, logits, tokens, *lengths)


def ctc_ignores_padding(device):
    problem = ctc_problem(10, 4, 5, [10, 6, 3], [4, 2, 0])
    logits, tokens = problem[0].clone(), problem[1].clone()
    logits[1, 6:], logits[2, 3:] = torch.nan, torch.inf
    tokens[1, 2:], tokens[2] = tokens[1, 1], 10**12
    assert_ctc(ctc_results(ctc_losses, device, logits, tokens, *problem[2:]), *problem)


def ctc_passes_nan_on(device):
    """The loop skips a step by its loss or gradient, so neither may hide a NaN."""
    logits, tokens, *lengths = ctc_problem(4, 2, 6, [4, 4, 4, 4, 1, 4], [2, 2, 2, 2, 2, 2])
    tokens[:] = torch.tensor([1, 2])
    logits[0, 0, 0] = logits[1, 3, 2] = logits[2, 1, 5] = logits[4, 0, 5] = torch.nan
    logits[3, 2, 5] = torch.inf
    losses, gradient = ctc_results(ctc_losses, device, logits, tokens, *lengths)
    assert losses.isnan().tolist() == [True, True, True, True, True, False]
    assert gradient.isnan().any(dim=(1, 2)).tolist() == [True, True, True, True, True, False]


def ctc_takes_minus_infinity_as_a_masked_token(device):
    logits, tokens, *lengths = ctc_problem(5, 2, 600, [5, 5], [2, 2])
    tokens[:] = torch.tensor([[550, 551], [550, 7]])
    logits[:, :, 1:520] = logits[:, 2, :520] = -torch.inf
    losses, gradient = ctc_results(ctc_losses, device, logits, tokens, *lengths)
    assert losses[1].isposinf() and not gradient[1].any()
    first_row = (x[:1] for x in (logits.clamp(min=-1e4), tokens, *lengths))
    assert_ctc((losses[:1], gradient[:1]), *first_row)


def ctc_stays_inside_its_tensors(device):
    logits, tokens, *_ = ctc_problem(5, 2, 4, [5, 5, 5, 5], [2, 2, 2, 2])
    tokens[1:, 1] = torch.tensor([10**12, -3, 0])
    too_long = torch.full((4,), 10**12)
    losses, gradient = ctc_results(ctc_losses, device, logits, tokens, too_long, too_long)
    assert losses[1:].isposinf().all() and not gradient[1:].any()
    whole = torch.tensor([5]), torch.tensor([2])
    assert_ctc((losses[:1], gradient[:1]), logits[:1], tokens[:1], *whole)


def ctc_takes_strided_input(device):
    problem = ctc_problem(7, 3, 5, [7, 5], [3, 2])

    def strided(*tensors):
        return ctc_losses(*(torch.stack([x, x], dim=-1)[..., 0] for x in tensors))

    assert_ctc(ctc_results(strided, device, *problem), *problem)


def ctc_stays_precise(device, frames, width):
    """Early in training a model emits only blanks, and the states are thousands of nats apart."""
    logits, *rest = ctc_problem(frames, width, 30, [frames], [width])
    logits[:, :, 0] += 20
    assert_ctc(ctc_results(ctc_losses, device, logits, *rest), logits, *rest)


def depthwise_problem(rows, frames, channels, kernel, dtype=torch.float32, seed=0):
    """x, the Conformer's Conv2d weight, the bias, and the gradient of the output."""
    torch.manual_seed(seed)
    x, y_gradient = torch.randn(2, rows, frames, channels).to(dtype)
    return x, torch.randn(channels, 1, 1, kernel), torch.randn(channels), y_gradient


def torch_depthwise(x, weight, bias, left):
    padded = F.pad(x.transpose(1, 2), (left, weight.size(1) - 1 - left))
    return F.conv1d(padded, weight[:, None], bias, groups=len(weight)).transpose(1, 2)


def depthwise_results(function, device, problem, left):
    """The output, and the gradients of x, the weight and the bias."""
    x, weight, bias = (tensor.detach().to(device).requires_grad_() for tensor in problem[:3])
    with torch.autocast(device, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        y = function(x, weight[:, 0, 0], bias, left)
    gradients = torch.autograd.grad(y, (x, weight, bias), problem[3].to(device))
    return [tensor.detach().cpu() for tensor in (y, *gradients)]


def assert_depthwise(results, problem, left):
    wanted = depthwise_results(torch_depthwise, "cpu", [x.double() for x in problem], left)
    dtype = problem[0].dtype
    assert [x.dtype for x in results] == [dtype, dtype, torch.float32, torch.float32]
    for got, exact in zip(results, wanted, strict=True):
        rtol = TOLERANCES[got.dtype]["rtol"]
        assert_close(got.double(), exact, rtol=rtol, atol=2e-6 * exact.abs().max().item())


def depthwise_matches(device, shape, left, **options):
    problem = depthwise_problem(*shape, **options)
    assert_depthwise(depthwise_results(depthwise_convolution, device, problem, left), problem, left)


def depthwise_of_random_shapes(device):
    for seed in range(5):
        torch.manual_seed(seed)
        frames, channels, kernel = torch.randint(1, 10, (3,)).tolist()
        left = torch.randint(kernel, ()).item()
        depthwise_matches(device, (2, frames, channels, kernel), left, seed=seed)


def depthwise_takes_strided_input(device):
    problem = depthwise_problem(2, 6, 4, 3)
    strided = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in problem]
    assert_depthwise(depthwise_results(depthwise_convolution, device, strided, 1), problem, 1)


def lattice_by_nodes(blanks, tokens, length, count):
    """One row's loss, by the textbook's recursion over single nodes."""
    sums = {(0, 0): blanks.new_zeros(())}
    for t in range(length):
        for u in range(not t, count + 1):
            ways = [sums[t - 1, u] + blanks[t - 1, u]] if t else []
            ways += [sums[t, u - 1] + tokens[t, u - 1]] if u else []
            sums[t, u] = torch.stack(ways).logsumexp(dim=0)
    return -sums[length - 1, count] - blanks[length - 1, count]


def lattice_matches(device, frames, width, lengths, counts):
    torch.manual_seed(0)
    scores = 3 * torch.randn(2, len(lengths), frames, width) - 4
    exact, weights = scores.double().requires_grad_(), torch.linspace(1, -0.5, len(lengths))
    wanted = torch.stack([*map(lattice_by_nodes, *exact, lengths, counts)])
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        scores[:, row, length:] = scores[:, row, :, count + 1 :] = torch.nan
    scores = scores.to(device).requires_grad_()
    sizes = (torch.tensor(each, device=device) for each in (lengths, counts))
    losses = transducer.solve_lattice(*scores, *sizes, use_kernel=True).losses.cpu()
    assert_close(losses.double(), wanted, rtol=1e-6, atol=1e-5)
    found = torch.autograd.grad(losses, scores, weights)[0].cpu().double()
    assert_close(found, torch.autograd.grad(wanted, exact, weights.double())[0], rtol=0, atol=1e-5)


def lattice_with_no_path_or_nan_harms_no_other_row(device):
    scores = torch.full((2, 3, 4, 3), -1.0, device=device)
    scores[1, 0, :, 1], scores[0, 1, 2, 1] = ctc.LOG_ZERO, torch.nan
    sizes = torch.tensor([[4] * 3, [2] * 3], device=device)
    losses = transducer.solve_lattice(*scores.requires_grad_(), *sizes, use_kernel=True).losses
    # Two tokens fall on four frames in ten ways, each of which takes six arcs.
    wanted = torch.tensor([torch.inf, torch.nan, 6 - torch.tensor(10.0).log()])
    assert_close(losses.cpu(), wanted, equal_nan=True)
    (gradient,) = torch.autograd.grad(losses.sum(), scores)
    assert not gradient[:, 0].any() and gradient[:, 2].isfinite().all()


def _lattice(frames, width, lengths, counts):
    return partial(lattice_matches, frames=frames, width=width, lengths=lengths, counts=counts)


def _depthwise(rows, frames, channels, kernel, left, **options):
    return partial(depthwise_matches, shape=(rows, frames, channels, kernel), left=left, **options)


def _ctc(frames, width, vocabulary, lengths, token_lengths, **options):
    sizes = {"frames": frames, "width": width, "vocabulary": vocabulary}
    return partial(ctc_matches, **sizes, lengths=lengths, token_lengths=token_lengths, **options)


CHECKS = {
    "ctc with many repeats": _ctc(17, 7, 3, [17, 12], [7, 5]),
    "ctc with 4,300 tokens": _ctc(9, 4, 4300, [9, 5], [4, 2]),
    "ctc in bf16": _ctc(9, 4, 600, [9, 5], [4, 2], dtype=torch.bfloat16),
    "ctc in fp16": _ctc(9, 4, 20, [9, 5], [4, 2], dtype=torch.float16),
    "ctc of one frame": _ctc(1, 2, 5, [1, 1, 1], [0, 1, 2]),
    "ctc of no frames": _ctc(3, 2, 5, [0, 0, 3], [0, 1, 0]),
    "ctc of no tokens": _ctc(4, 0, 5, [4, 2], [0, 0]),
    "ctc that fills its block": partial(ctc_stays_precise, frames=150, width=128),
    "ctc in a larger block": _ctc(6, 300, 5, [6], [3]),
    "lattice with padding": _lattice(9, 5, [9, 4, 1, 6], [4, 0, 3, 2]),
    "lattice of one node": _lattice(1, 1, [1], [0]),
    "lattice that fills its block": _lattice(3, 128, [3], [127]),
    "lattice in a larger block": _lattice(2, 130, [2], [129]),
    "depthwise over several tiles": _depthwise(2, 70, 72, 5, left=2),
    "depthwise, causal": _depthwise(2, 20, 8, 16, left=15),
    "depthwise under bf16 autocast": _depthwise(2, 40, 8, 31, left=15, dtype=torch.bfloat16),
    "depthwise of one frame": _depthwise(2, 1, 3, 7, left=3),
    "depthwise with one tap": _depthwise(1, 4, 1, 1, left=0),
} | {
    check.__name__.replace("_", " "): check
    for check in (
        ctc_of_random_shapes,
        ctc_needs_a_blank_between_repeats,
        ctc_ignores_padding,
        ctc_passes_nan_on,
        ctc_takes_minus_infinity_as_a_masked_token,
        ctc_stays_inside_its_tensors,
        ctc_takes_strided_input,
        lattice_with_no_path_or_nan_harms_no_other_row,
        depthwise_of_random_shapes,
        depthwise_takes_strided_input,
    )
}
# These would take the interpreter too long.
LARGE_CHECKS = {
    "ctc of 2,000 frames and 1,024 tokens": partial(ctc_stays_precise, frames=2000, width=1024),
    "ctc of a batch": _ctc(112, 32, 4300, [112, 90, 70] * 4, [32, 9, 20] * 4, dtype=torch.bfloat16),
    "lattice of 300 frames": _lattice(300, 32, [300], [31]),
    "depthwise of a batch": _depthwise(8, 112, 512, 31, left=15, dtype=torch.bfloat16),
}


def step_inputs(device, frames=12, width=4, lengths=(12, 9, 4), token_lengths=(4, 2, 1), seed=0):
    """The arguments of `step_losses`."""
    x, *rest = ctc_problem(frames, width, 6, lengths, token_lengths, torch.bfloat16, seed)
    leaves = [leaf.to(device).requires_grad_() for leaf in (x, torch.randn(6, 5), torch.randn(6))]
    return leaves + [tensor.to(device) for tensor in rest]


def step_losses(x, weight, bias, *rest):
    return ctc_losses(depthwise_convolution(x, weight, bias, 2), *rest)


def take_step(*inputs, function=step_losses):
    """The losses and the three gradients of a step through both operators."""
    losses = function(*inputs)
    return [losses.detach(), *torch.autograd.grad(losses.sum(), inputs[:3])]


def check_compiled(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(step_losses, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in (step_inputs(device), step_inputs(device, 20, 7, (20, 15), (7, 3))):
            assert_close(take_step(*inputs, function=compiled), take_step(*inputs), rtol=0, atol=0)


def check_replay(device, record):
    """`record` takes a function, and returns one that replays its kernels on the same memory."""
    inputs, results = step_inputs(device), []
    replay = record(lambda: results.append(take_step(*inputs)))
    for seed, lengths, token_lengths in [(1, (5, 12, 12), (2, 4, 0)), (2, (12, 2, 1), (3, 4, 1))]:
        new = step_inputs(device, lengths=lengths, token_lengths=token_lengths, seed=seed)
        for place, values in zip(inputs, new, strict=True):
            place.detach().copy_(values.detach())
        replay()
        assert_close(results[-1], take_step(*new), rtol=0, atol=0)


def opcheck(device, dtype):
    x, weight, bias, *rest = step_inputs(device)
    x = x.detach().to(dtype)
    saved = ctc.ctc_forward(x, *rest)
    leaf = x.clone().requires_grad_()
    arguments = {
        ctc.ctc_forward: (leaf, *rest),
        ctc.ctc_backward: (torch.ones_like(saved[0]), x, *rest[:2], *saved),
        transducer.sum_paths: (x.float(), x.float().flip(0)),
        depthwise.depthwise_forward: (leaf, weight, bias, 2),
        depthwise.parameter_gradients: (x, x.flip(0), 5, 2),
    }
    for operator in TRITON_VERSIONS:
        torch.library.opcheck(operator, arguments[operator])
