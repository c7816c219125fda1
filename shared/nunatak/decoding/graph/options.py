"""What the back ends take and give."""

import math
from dataclasses import dataclass

from nunatak.errors import UserError

ScoredPath = tuple[list[int], float, float]  # labels, acoustic score, LM score before scaling


@dataclass(frozen=True)
class GraphOptions:
    lm_scale: float = 1.0
    num_paths: int = 100  # sampled from a lattice for an n-best list
    nbest_scale: float = 0.5  # multiplies scores while sampling; less gives more distinct paths
    search_beam: float = 20.0  # natural log
    output_beam: float = 8.0  # how far below the best a path may be and stay in the lattice
    min_active_states: int = 30
    max_active_states: int = 10_000

    def __post_init__(self) -> None:
        lowest = {"lm_scale": 0, "nbest_scale": 0, "num_paths": 1, "min_active_states": 1}
        lowest |= {"max_active_states": self.min_active_states + 1}
        for name, value in vars(self).items():
            is_valid = value >= lowest[name] if name in lowest else value > 0
            if not (is_valid and math.isfinite(value)):
                wanted = f"of at least {lowest[name]}" if name in lowest else "above 0"
                raise UserError(f"--{name.replace('_', '-')} is {value}. Give a number {wanted}.")
