"""The mean of several checkpoints' weights."""

from collections.abc import Sequence
from pathlib import Path

from nunatak.checkpoints.file import load_checkpoint, save_checkpoint
from nunatak.errors import UserError

_TRAINING_ONLY = ("optimizer", "data", "saved_as")


def average_checkpoints(paths: Sequence[Path], output: Path) -> None:
    state = load_checkpoint(paths[-1])
    sums = {name: t.double() for name, t in state["model"].items() if t.is_floating_point()}
    for path in paths[:-1]:
        other = load_checkpoint(path)
        shared = other["identity"].keys() & state["identity"].keys()  # older ones hold fewer facts
        differs = any(other["identity"][name] != state["identity"][name] for name in shared)
        if differs or other["model"].keys() != state["model"].keys():
            raise UserError(f"{path} and {paths[-1]} are of different runs. Lower --avg.")
        for name in sums:
            sums[name] += other["model"][name]
    for name, total in sums.items():
        state["model"][name].copy_(total / len(paths))
    kept = {key: value for key, value in state.items() if key not in _TRAINING_ONLY}
    save_checkpoint(output, {**kept, "averaged": [path.name for path in paths]})
