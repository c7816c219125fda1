"""The forward-backward algorithm on the RNN-T lattice, with no host sync.

Node (t, u) is frame t with u tokens emitted. A blank leads from there to (t + 1, u), and the next
token to (t, u + 1). A path ends with a blank on the last frame.

Only the recursion, `sum_paths`, has a Triton version. It knows no lengths, because the arcs are
edited beforehand so that every row's paths run on through its padding at no cost.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.models.kernels.ctc import LOG_ZERO


class Lattice(NamedTuple):
    """Each row's RNN-T loss, and the posterior of each arc. Only the loss has a gradient."""

    losses: Tensor  # (rows,). It is infinite if a row has no path.
    blank_occupancy: Tensor  # (rows, frames, width)
    token_occupancy: Tensor  # (rows, frames, width)


def solve_lattice(
    blanks: Tensor, tokens: Tensor, lengths: Tensor, token_lengths: Tensor, *, use_kernel: bool
) -> Lattice:
    """Sum over the paths, given each node's log-probability of the blank and of the next token.

    blanks, tokens: (rows, frames, width), in float32. The width exceeds the longest transcript.
    lengths, token_lengths: (rows,), on the same device. Nodes beyond them may hold anything.
    """
    frame = torch.arange(blanks.size(1), device=blanks.device)[:, None]
    done = torch.arange(blanks.size(2), device=blanks.device)
    length, count = lengths[:, None, None], token_lengths[:, None, None]
    may_go_on = (done == count) | ((done < count) & (frame < length - 1))
    blanks = blanks.where(frame < length, 0).where(may_go_on, LOG_ZERO)
    tokens = tokens.where((frame < length) & (done < count), LOG_ZERO)
    return Lattice(*_SumOverPaths.apply(blanks, tokens, use_kernel))


def solve_modified_lattice(
    blanks: Tensor, tokens: Tensor, lengths: Tensor, token_lengths: Tensor, *, use_kernel: bool
) -> Lattice:
    """`solve_lattice` for modified RNN-T, in which a token consumes its frame as a blank does.

    Counted by blanks in place of frames, such paths are those of a regular lattice.
    """
    rows, frames, width = blanks.shape
    steps = torch.arange(frames + 1, device=blanks.device)[:, None]
    done = torch.arange(width, device=blanks.device)
    places = (steps + done).clamp(max=frames - 1).expand(rows, -1, -1)
    # The regular lattice's last blank falls after the last frame, where it costs nothing.
    by_blanks = blanks.gather(1, places).where(steps + done < lengths[:, None, None], 0)
    most_blanks = lengths - token_lengths + 1
    losses, *occupancies = solve_lattice(
        by_blanks, tokens.gather(1, places), most_blanks, token_lengths, use_kernel=use_kernel
    )
    back = (steps[:-1] - done).expand(rows, -1, -1)
    return Lattice(losses, *(x.gather(1, back.clamp(min=0)) * (back >= 0) for x in occupancies))


class _SumOverPaths(torch.autograd.Function):
    """The forward-backward algorithm. The gradient of an arc's score is minus its occupancy."""

    @staticmethod
    def forward(ctx: Any, blanks: Tensor, tokens: Tensor, use_kernel: bool) -> tuple[Tensor, ...]:
        into_by_blank = F.pad(blanks[:, :-1], (0, 0, 1, 0), value=LOG_ZERO)
        into_by_blank[:, 0, 0] = 0  # Every path starts here.
        into_by_token = F.pad(tokens[:, :, :-1], (1, 0), value=LOG_ZERO)
        # The sums from each node to the end are the same recursion on the mirrored lattice.
        sums = (sum_paths if use_kernel else plain_sum_paths)(
            torch.cat([into_by_blank, blanks.flip(1, 2)]),
            torch.cat([into_by_token, tokens.flip(1, 2)]),
        )
        before, after = sums[: len(blanks)], sums[len(blanks) :].flip(1, 2)
        total = after[:, :1, :1]
        has_no_path = total < LOG_ZERO / 2
        before = (before - total).masked_fill(has_no_path, -torch.inf)
        on_blank = (before + blanks + F.pad(after[:, 1:], (0, 0, 0, 1))).exp().to(blanks.dtype)
        on_token = (before + tokens + F.pad(after[:, :, 1:], (0, 1))).exp().to(blanks.dtype)
        ctx.save_for_backward(on_blank, on_token)
        ctx.mark_non_differentiable(on_blank, on_token)
        ctx.set_materialize_grads(False)
        losses = (-total).masked_fill(has_no_path, torch.inf).flatten().to(blanks.dtype)
        return losses, on_blank, on_token

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: None) -> tuple[Tensor, Tensor, None]:
        on_blank, on_token = ctx.saved_tensors
        return -gradient[:, None, None] * on_blank, -gradient[:, None, None] * on_token, None


def plain_sum_paths(by_blank: Tensor, by_token: Tensor) -> Tensor:
    """Fill a float64 table of (rows, frames, width), from the arcs that lead into each node.

    With + for the log of a sum of exponentials, and with sums[-1, u] = 0,

        sums[t, u] = (sums[t - 1, u] plus by_blank[t, u]) + (sums[t, u - 1] plus by_token[t, u])

    All nodes of one diagonal t + u are independent, so the loop runs over the diagonals. The sums
    reach thousands of nats, where float32 would put a visible error into the gradient's exponent.
    """
    rows, frames, width = by_blank.shape
    column = torch.arange(width, device=by_blank.device)
    frame = torch.arange(frames + width - 1, device=by_blank.device)[:, None] - column
    places = frame.clamp(0, frames - 1).expand(rows, -1, -1)
    blanks = by_blank.gather(1, places).where(frame >= 0, 0).double().unbind(1)
    tokens = by_token.gather(1, places).where(frame >= 0, LOG_ZERO).double().unbind(1)

    # The table begins with a diagonal of zeros, and with a column that no path comes from.
    table = by_blank.new_zeros((len(frame) + 1, rows, 1 + width), dtype=torch.float64)
    table[:, :, 0] = LOG_ZERO
    here, one_fewer = table[:, :, 1:].unbind(), table[:, :, :-1].unbind()
    for diagonal, (blank, token) in enumerate(zip(blanks, tokens, strict=True)):
        torch.logaddexp(here[diagonal] + blank, one_fewer[diagonal] + token, out=here[diagonal + 1])
    diagonals = torch.arange(frames, device=by_blank.device)[:, None] + column
    return table[1:, :, 1:].transpose(0, 1).gather(1, diagonals.expand(rows, -1, -1))


@torch.library.custom_op("nunatak::sum_paths", mutates_args=(), device_types="cpu")
def sum_paths(by_blank: Tensor, by_token: Tensor) -> Tensor:
    """`plain_sum_paths` as one GPU kernel, in place of three per diagonal."""
    return plain_sum_paths(by_blank, by_token)


@sum_paths.register_kernel("cuda")
def sum_paths_with_triton(by_blank: Tensor, by_token: Tensor) -> Tensor:
    from nunatak.models.kernels import transducer_triton

    with torch.cuda.device_of(by_blank):
        return transducer_triton.sum_paths(by_blank.contiguous(), by_token.contiguous())


@sum_paths.register_fake
def _empty_sums(by_blank: Tensor, by_token: Tensor) -> Tensor:
    return by_blank.new_empty(by_blank.shape, dtype=torch.float64)
