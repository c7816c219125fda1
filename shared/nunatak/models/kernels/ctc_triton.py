# mypy: allow-untyped-defs
"""The CTC loss in Triton. `ctc.py` defines the normalizers and the occupancy.

Only the first and the last of the four kernels touch a tensor as large as the logits. No kernel
uses atomics, so the same input always gives the same bits. All tensors are contiguous, and a
kernel's lower-case arguments are pointers to them, apart from the sizes `frames` and `width`.

Those two sizes change from batch to batch, so Triton does not specialise on their values.
The vocabulary is a constant, which lets the compiler use the widest loads that its size allows.
Lengths are clamped and tokens are checked, so no input makes a kernel leave its tensors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nunatak.models.kernels import ctc

LOG_ZERO = tl.constexpr(ctc.LOG_ZERO)
INFINITY = tl.constexpr(float("inf"))
# A program that reads the logits takes TILE_FRAMES frames. It takes their vocabulary in blocks of
# at most TILE_COLUMNS, and the transcript in blocks of TILE_TOKENS.
TILE_FRAMES = tl.constexpr(8)
TILE_COLUMNS = 512
TILE_TOKENS = tl.constexpr(64)
# The recursion holds a whole transcript in one block, whose size is a power of two. With this as
# the smallest size, all widths up to 1,024 need four compilations.
SMALLEST_BLOCK = 128


@triton.jit
def _load_token(tokens, column, width, VOCABULARY: tl.constexpr):
    """The token of each of a row's 1 + width columns, and whether the logits have that token."""
    token = tl.load(tokens + column - 1, (column > 0) & (column <= width), 0)
    return token, (column == 0) | ((token > 0) & (token < VOCABULARY))


@triton.jit(do_not_specialize=["frames", "width"])
def score_frames(
    logits,
    tokens,
    lengths,
    normalizers,
    scores,
    frames,
    width,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write the normalizers, and copy the logits of the blank and the tokens into `scores`.

    scores: (rows, frames, 1 + width). Its padded frames are neither written nor read.
    """
    row = tl.program_id(0).to(tl.int64)
    t = tl.program_id(1) * TILE_FRAMES + tl.arange(0, TILE_FRAMES)[:, None]
    frame = row * frames + t
    is_real = t < tl.minimum(tl.load(lengths + row), frames)
    logits += frame * VOCABULARY

    # One pass gives the log-sum-exp: whenever the maximum grows, the sum so far is scaled down.
    highest = tl.full([TILE_FRAMES, 1], LOG_ZERO, tl.float32)
    total = tl.zeros([TILE_FRAMES, 1], tl.float32)
    for start in range(0, VOCABULARY, COLUMNS):
        v = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(logits + v, is_real & (v < VOCABULARY), 0).to(tl.float32)
        values = tl.where(v < VOCABULARY, values, -INFINITY)
        higher = tl.maximum(highest, tl.max(values, 1, keep_dims=True))
        total *= tl.exp(highest - higher)
        total += tl.sum(tl.exp(values - higher), 1, keep_dims=True)
        highest = higher
    tl.store(normalizers + frame, tl.where(is_real, highest + tl.log(total), 0), t < frames)

    # These logits were read a moment ago, so they should come from the cache.
    first = 0
    while first <= width:
        column = first + tl.arange(0, TILE_TOKENS)[None, :]
        token, exists = _load_token(tokens + row * width, column, width, VOCABULARY)
        score = tl.load(logits + token, is_real & exists, 0).to(tl.float32)
        score = tl.where(exists, tl.maximum(score, LOG_ZERO), LOG_ZERO)
        tl.store(scores + frame * (1 + width) + column, score, is_real & (column <= width))
        first += TILE_TOKENS


@triton.jit
def log_add(a, b):
    """log(exp(a) + exp(b)) of float64 values. Most GPUs are slow at exp and log in float64, and
    the term that needs them is at most log 2, so float32 is enough for it."""
    return tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs((a - b).to(tl.float32))))


@triton.jit(do_not_specialize=["frames", "width"])
def sum_alignments(
    scores,
    normalizers,
    tokens,
    lengths,
    token_lengths,
    lattice,
    totals,
    losses,
    frames,
    width,
    BLOCK: tl.constexpr,
):
    """Run the CTC recursion for one row in one direction.

    After each frame an alignment is in the blank before all tokens (`leading`), in token u
    (`in_token[u]`), or in the blank after token u (`in_blank[u]`). With + for the log of a sum
    of exponentials, the next frame gives

        in_blank[u] = (in_blank[u] + in_token[u]), plus the blank's score
        in_token[u] = (in_token[u] + in_blank[u - 1] + in_token[u - 1]), plus token u's score

    where in_token[u - 1] is left out if the two tokens are equal, and token 0 is entered from
    `leading`. The backward direction is the same recursion on reversed frames and tokens.

    The states grow by several nats a frame. After 2,000 frames float32 would round them to 0.001
    at every step, and that error would enter the gradient's exponent, so they are float64.
    They sum raw logits: every alignment has the same normalizers, which are added once at the end.

    lattice: (rows, 2, frames, width). `in_token` of both directions. The backward direction
        leaves the frame's own score out, so that the sum of the two counts it once.
    totals: (rows,). The log of the sum over all alignments.
    """
    row = tl.program_id(0).to(tl.int64)
    is_backward = tl.program_id(1) == 1
    length = tl.minimum(tl.load(lengths + row), frames).to(tl.int32)
    count = tl.minimum(tl.load(token_lengths + row), width).to(tl.int32)
    u = tl.arange(0, BLOCK)
    is_token = u < count
    place = tl.where(is_backward, count - 1 - u, u)
    token = tl.load(tokens + row * width + place, is_token, 0)
    is_repeated = token == tl.gather(token, tl.minimum(u + 1, BLOCK - 1), 0)
    previous = tl.maximum(u - 1, 0)
    lattice += (2 * row + tl.program_id(1)) * frames * width

    leading = tl.zeros([], tl.float64)
    in_token = tl.full([BLOCK], LOG_ZERO, tl.float64)
    in_blank = tl.full([BLOCK], LOG_ZERO, tl.float64)
    normalizer = tl.zeros([], tl.float64)
    # Triton's interpreter, which the tests use, cannot run a for loop up to a length in a tensor.
    step = 0
    while step < length:
        t = tl.where(is_backward, length - 1 - step, step).to(tl.int64)
        frame = row * frames + t
        blank_score = tl.load(scores + frame * (1 + width))
        token_score = tl.load(scores + frame * (1 + width) + 1 + place, is_token, 0)
        normalizer += tl.load(normalizers + frame)

        in_either = log_add(in_blank, in_token)
        handed_on = tl.gather(tl.where(is_repeated, in_blank, in_either), previous, 0)
        arrived = log_add(in_token, tl.where(u == 0, leading, handed_on))
        in_token = arrived + token_score
        in_blank = in_either + blank_score
        leading += blank_score
        tl.store(lattice + t * width + place, tl.where(is_backward, arrived, in_token), is_token)
        step += 1

    if tl.program_id(1) == 0:
        ended = tl.sum(tl.where(u == count - 1, log_add(in_blank, in_token), 0))
        total = tl.where(count > 0, ended, leading)
        tl.store(totals + row, total)
        # A NaN anywhere in a real frame is in its normalizer, and so makes the loss NaN.
        tl.store(losses + row, normalizer + tl.where(total > LOG_ZERO / 2, -total, INFINITY))


@triton.jit(do_not_specialize=["frames", "width"])
def find_occupancy(
    lattice,
    totals,
    lengths,
    token_lengths,
    ordered,
    places,
    run_ends,
    occupancy,
    frames,
    width,
    FRAMES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the occupancy of FRAMES frames of one row.

    The tokens are taken in sorted order, where equal ones form a run. The sum over a run is then
    a difference of cumulative sums, which needs no atomics.

    ordered, places, run_ends: (rows, width). The sorted tokens, the place of each in the
        transcript, and the index just past its run.
    """
    row = tl.program_id(0).to(tl.int64)
    t = tl.program_id(1).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    inside = i < width
    place = tl.load(places + row * width + i, inside, 0)
    run_end = tl.load(run_ends + row * width + i, inside, 1).to(tl.int32)
    token = tl.load(ordered + row * width + i, inside, 0)
    starts_run = token != tl.load(ordered + row * width + i - 1, inside & (i > 0), 0)

    total = tl.load(totals + row)
    length = tl.minimum(tl.load(lengths + row), frames)
    is_real = t < tl.where(total > LOG_ZERO / 2, length, 0)  # No frame counts if nothing fits.
    is_state = is_real & inside & (place < tl.load(token_lengths + row))
    forward = tl.load(lattice + (2 * row * frames + t) * width + place, is_state, 0)
    backward = tl.load(lattice + ((2 * row + 1) * frames + t) * width + place, is_state, 0)
    own = tl.exp(tl.where(is_state, forward + backward - total, LOG_ZERO).to(tl.float32))

    so_far = tl.cumsum(own, 1)
    of_run = tl.gather(so_far, tl.broadcast_to(run_end - 1, [FRAMES, BLOCK]), 1) - so_far + own
    occupancy += (row * frames + t) * (1 + width)
    of_token = tl.where(is_state & starts_run, of_run, 0)
    tl.store(occupancy + 1 + place, of_token, (t < frames) & inside)
    # A frame that emits no token emits the blank.
    tl.store(occupancy, tl.where(is_real, 1 - tl.sum(own, 1, keep_dims=True), 0), t < frames)


@triton.jit(do_not_specialize=["frames", "width"])
def write_gradient(
    loss_gradients,
    logits,
    tokens,
    lengths,
    losses,
    normalizers,
    occupancy,
    gradient,
    frames,
    width,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write the softmax of a tile of frames, then correct the few columns that have occupancy."""
    row = tl.program_id(0).to(tl.int64)
    t = tl.program_id(1) * TILE_FRAMES + tl.arange(0, TILE_FRAMES)[:, None]
    frame = row * frames + t
    length = tl.minimum(tl.load(lengths + row), frames)
    is_real = t < tl.where(tl.load(losses + row) == INFINITY, 0, length)
    scale = tl.load(loss_gradients + row)
    normalizer = tl.load(normalizers + frame, is_real, 0)
    logits += frame * VOCABULARY
    gradient += frame * VOCABULARY

    for start in range(0, VOCABULARY, COLUMNS):
        v = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(logits + v, is_real & (v < VOCABULARY), 0).to(tl.float32)
        dense = tl.where(is_real, scale * tl.exp(values - normalizer), 0)
        tl.store(gradient + v, dense, (t < frames) & (v < VOCABULARY))

    # Other threads of this program wrote the columns that are corrected now, and must be done.
    tl.debug_barrier()
    first = 0
    while first <= width:
        column = first + tl.arange(0, TILE_TOKENS)[None, :]
        token, exists = _load_token(tokens + row * width, column, width, VOCABULARY)
        occupied = tl.load(occupancy + frame * (1 + width) + column, is_real & exists, 0)
        # Only a token's first place has occupancy, so no two threads write to one address.
        changes = occupied != 0
        score = tl.load(logits + token, changes, 0).to(tl.float32)
        tl.store(gradient + token, scale * (tl.exp(score - normalizer) - occupied), changes)
        first += TILE_TOKENS


def _vocabulary_constants(vocabulary: int) -> dict[str, int]:
    columns = min(triton.next_power_of_2(vocabulary), TILE_COLUMNS)
    return {"VOCABULARY": vocabulary, "COLUMNS": columns}


def forward(
    logits: Tensor, tokens: Tensor, lengths: Tensor, token_lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows, frames, vocabulary = logits.shape
    width = tokens.size(1)
    losses, normalizers, occupancy = ctc.empty_results(logits, tokens)
    scores = torch.empty_like(occupancy)
    lattice = logits.new_empty((rows, 2, frames, width), dtype=torch.float64)
    totals = logits.new_empty((rows,), dtype=torch.float64)

    score_frames[rows, triton.cdiv(frames, TILE_FRAMES.value)](
        logits, tokens, lengths, normalizers, scores,
        frames, width, **_vocabulary_constants(vocabulary),
    )  # fmt: skip
    block = max(triton.next_power_of_2(width), SMALLEST_BLOCK)
    sum_alignments[rows, 2](
        scores, normalizers, tokens, lengths, token_lengths, lattice, totals, losses,
        frames, width, BLOCK=block,
    )  # fmt: skip
    # The sort is stable, so each run starts with its token's first place in the transcript.
    ordered, places = tokens.sort(dim=1, stable=True)
    run_ends = torch.searchsorted(ordered, ordered, right=True)
    tile_frames = max(1024 // block, 1)  # That gives each of a program's 128 threads 8 values.
    find_occupancy[rows, triton.cdiv(frames, tile_frames)](
        lattice, totals, lengths, token_lengths, ordered, places, run_ends, occupancy,
        frames, width, FRAMES=tile_frames, BLOCK=block,
    )  # fmt: skip
    return losses, normalizers, occupancy


def backward(
    loss_gradients: Tensor,
    logits: Tensor,
    tokens: Tensor,
    lengths: Tensor,
    losses: Tensor,
    normalizers: Tensor,
    occupancy: Tensor,
) -> Tensor:
    rows, frames, vocabulary = logits.shape
    gradient = torch.empty_like(logits)
    write_gradient[rows, triton.cdiv(frames, TILE_FRAMES.value)](
        loss_gradients, logits, tokens, lengths, losses, normalizers, occupancy, gradient,
        frames, tokens.size(1), **_vocabulary_constants(vocabulary),
    )  # fmt: skip
    return gradient
