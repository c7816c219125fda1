"""Averaged weights: a checkpoint's running average, and the mean of several checkpoints.

A checkpoint's `average` has the `count` of its samples, and either `weights` or `offsets`. Those
leave out the frozen tensors. `prefers_average` says that it beat the plain weights on dev.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from nunatak.errors import UserError
from nunatak.runtime.checkpoints.baseline import is_baseline
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint

_TRAINING_ONLY = ("optimizer", "data", "saved_as", "average")


def averaged_weights(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the running average as a whole state dict, or the plain weights if there is none."""
    plain, average = state["model"], state.get("average", {})
    moved = {name: plain[name] + offset for name, offset in average.get("offsets", {}).items()}
    return {**plain, **moved, **average.get("weights", {})}


def shrink_average(state: dict[str, Any]) -> None:
    """Halve the average's size. Its offsets from the weights are small, so bf16 loses little."""
    if "weights" in (average := state.get("average", {})):
        means = average.pop("weights")
        average["offsets"] = {k: (mean - state["model"][k]).bfloat16() for k, mean in means.items()}


def uses_average(state: Mapping[str, Any], path: Path, wanted: bool | None = None) -> bool:
    """Whether to take the running average. `wanted` is the value of --use-averaged-model."""
    if is_baseline(state):  # Before the first step, the average is the weights.
        return False
    if wanted and "average" not in state:
        raise UserError(
            f"{path} holds no running average of its weights. Leave out --use-averaged-model."
        )
    return bool(state.get("prefers_average")) if wanted is None else wanted


def _add(sums: dict[str, Tensor], weights: Mapping[str, Tensor], count: int) -> None:
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            sums[name] = sums.get(name, 0) + count * tensor.double()


def average_checkpoints(
    paths: Sequence[Path], output: Path, running: Sequence[tuple[Path, int]] | None = None
) -> None:
    """Write the mean of the files' weights and, if all have one, of their running averages.

    `running` names other files for the latter, each with the sign of its samples.
    """
    signs = dict.fromkeys(paths, 1) if running is None else dict(running)
    last = load_checkpoint(paths[-1])
    plain_sums: dict[str, Tensor] = {}
    running_sums: dict[str, Tensor] = {}
    counts, votes = [], 0
    for path in dict.fromkeys([*paths, *signs]):
        state = last if path == paths[-1] else load_checkpoint(path)
        shared = state["identity"].keys() & last["identity"].keys()  # Older files hold fewer facts.
        differs = any(state["identity"][name] != last["identity"][name] for name in shared)
        if differs or state["model"].keys() != last["model"].keys():
            raise UserError(f"{path} and {paths[-1]} are of different runs. Lower --avg.")
        if path in paths:
            votes += bool(state.get("prefers_average"))
            _add(plain_sums, state["model"], 1)
        if path in signs:
            counts.append(signs[path] * state.get("average", {}).get("count", 0))
            _add(running_sums, averaged_weights(state), counts[-1])
    has_average = all(counts) and sum(counts) > 0

    def means(sums: dict[str, Tensor], count: int) -> dict[str, Tensor]:
        return {name: (total / count).to(last["model"][name].dtype) for name, total in sums.items()}

    result = {key: value for key, value in last.items() if key not in _TRAINING_ONLY}
    result["model"] = {**last["model"], **means(plain_sums, len(paths))}
    result["prefers_average"] = has_average and 2 * votes > len(paths)
    if has_average:
        result["average"] = {"count": sum(counts), "weights": means(running_sums, sum(counts))}
    save_checkpoint(output, {**result, "averaged": [path.name for path in paths]})
