"""The walk over the grid of scales."""

import itertools

import pytest

from nunatak.decoding.methods import CtcBeamSearch
from nunatak.evaluation.tuning import search_grid

NAMES = ["lm_scale", "length_bonus"]
GRIDS = {name: scale.grid for name, scale in CtcBeamSearch().scales().items()}
DEFAULT_SCALES = {"lm_scale": 0.5, "length_bonus": 0.0}


def test_finds_the_bottom_of_a_slanted_valley_without_repeating_a_point():
    for goal in itertools.product(*(range(len(GRIDS[name])) for name in NAMES)):
        tried = []

        def count(points, goal=goal, tried=tried):
            places = [[GRIDS[name].index(point[name]) for name in NAMES] for point in points]
            tried += map(tuple, places)
            offsets = [(i - goal[0], j - goal[1]) for i, j in places]
            return [1 + 5 * (a - b) ** 2 + (a + b) ** 2 for a, b in offsets]

        found = search_grid(DEFAULT_SCALES, GRIDS, count)
        assert tuple(GRIDS[name].index(found[name]) for name in NAMES) == goal
        assert len(set(tried)) == len(tried)


@pytest.mark.parametrize("errors", [0, 7])
def test_a_tie_keeps_the_defaults(errors):
    assert search_grid(DEFAULT_SCALES, GRIDS, lambda p: [errors] * len(p)) == DEFAULT_SCALES


def test_a_given_scale_stays():
    start = {"lm_scale": 0.123, "length_bonus": 0.0}
    grids = {"length_bonus": GRIDS["length_bonus"]}
    found = search_grid(start, grids, lambda ps: [abs(p["length_bonus"] + 2) for p in ps])
    assert found == {"lm_scale": 0.123, "length_bonus": -2}
