import numpy as np
import pytest

from nunatak.data.batching.lhotse_sampler import DynamicBucketingPlanner
from nunatak.data.batching.plan import Planner, PlanSettings, frames_at_speed, sorted_batches


def random_planner(seed, kind=Planner):
    rng = np.random.default_rng(seed)
    frames = np.maximum(1, rng.lognormal(5, 1, rng.choice([1, 2, 101, 700]))).astype(np.int32)
    min_frames = (frames * rng.uniform(0.2, 1.05, len(frames))).astype(np.int32)
    frames[0], min_frames[0] = 100, 1  # one usable cut at least
    settings = PlanSettings(
        int(rng.choice([300, 2000, 10**6])),
        int(rng.choice([1, 2, 7, 30])),
        (0.9, 1.0, 1.1),
        seed,
        max_rows=[None, 1, 5][seed % 3],
    )
    return kind(frames, min_frames, settings), frames, min_frames


@pytest.mark.parametrize("kind", [Planner, DynamicBucketingPlanner])
@pytest.mark.parametrize("seed", range(30))
def test_each_usable_cut_is_planned_once_and_fits(seed, kind):
    planner, frames, min_frames = random_planner(seed, kind)
    limits, plan = planner.settings, planner.plan(epoch=1)
    batches = [plan[position] for position in range(len(plan))]
    usable = np.flatnonzero((frames >= min_frames) & (frames <= limits.max_size))
    assert sorted(np.concatenate([batch.items for batch in batches])) == list(usable)
    for batch in batches:
        lengths = frames_at_speed(frames[batch.items], batch.speeds)
        assert (lengths <= batch.shape.length).all() and (lengths >= min_frames[batch.items]).all()
        assert 0 < len(batch.items) <= batch.shape.rows <= (limits.max_rows or len(frames))
        assert batch.shape.rows * batch.shape.length <= limits.max_size
    if kind is Planner:
        assert {batch.shape for batch in batches} <= set(planner.shapes)
        assert len(planner.shapes) <= limits.num_buckets


@pytest.mark.parametrize("seed", range(20))
def test_ranks_take_equal_steps_and_share_the_rest_of_the_epoch(seed):
    plan, rng = random_planner(seed)[0].plan(1), np.random.default_rng(seed)
    start, world, per_rank = (int(rng.integers(*r)) for r in ((0, len(plan)), (1, 9), (1, 4)))
    shares = [plan.deal(start, rank, world, per_rank) for rank in range(world)]
    assert len({len(share) for share in shares}) == 1 and len(shares[0]) % per_rank == 0
    dealt = [cut for share in shares for batch in share for cut in batch.items]
    assert sorted(dealt) == sorted(c for p in range(start, len(plan)) for c in plan[p].items)


@pytest.mark.parametrize("kind", [Planner, DynamicBucketingPlanner])
def test_order_depends_on_seed_and_epoch_alone(kind):
    frames = np.random.default_rng(0).integers(50, 900, 300).astype(np.int32)

    def order(seed, epoch):
        plan = kind(frames, frames * 0, PlanSettings(3000, seed=seed)).plan(epoch)
        return [tuple(plan[position].items) for position in range(len(plan))]

    assert order(1, 1) == order(1, 1)
    assert set(order(1, 1)) != set(order(1, 2)) and order(1, 2) != order(2, 1)


def test_bucket_edges_are_the_best_there_are():
    frames = np.random.default_rng(3).integers(1, 40, 60).astype(np.int32)

    def padded(edges):
        return sum(min(edge for edge in edges if edge >= length) for length in frames)

    chosen = [shape.length for shape in Planner(frames, frames * 0, PlanSettings(999, 3)).shapes]
    assert padded(chosen) == min(padded([a, b, frames.max()]) for a in range(40) for b in range(a))


def test_scoring_batches_drop_nothing_however_long():
    frames = np.array([5, 9000, 1, 40, 40, 300])
    batches = sorted_batches(frames, max_size=100)
    assert [list(batch.items) for batch in batches] == [[1], [5], [3, 4], [0, 2]]
