"""Drives any torch optimiser: the learning-rate schedule, skipped steps and resuming."""

from typing import Any

import torch
from torch import Tensor

from nunatak.errors import UserError


class Updater:
    """Wraps the optimiser that a recipe built, once its parameters are on their device."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        optimizer.load_state_dict(optimizer.state_dict())  # Its state follows the parameters.
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        # Each group's hyperparameters as the recipe set them. Their `lr` is the peak.
        self._given = [
            {k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups
        ]
        self.peak_rate = float(self._given[0]["lr"])

    def update(self, factor: float, skip: Tensor) -> None:
        """Step at `factor` times each group's peak learning rate, unless `skip` is true.

        An optimiser that supports torch's GradScaler, as the fused ones do, reads `skip` on the
        device. Any other costs one host sync per step.
        """
        for group, given in zip(self.optimizer.param_groups, self._given, strict=True):
            group["lr"] = given["lr"] * factor
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
        elif skip:
            return
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict() | {"given": self._given}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the saved state, but keep the group settings that the user has changed since.

        The rest of each group comes back too, since some optimisers keep counters there.
        """
        groups = self.optimizer.state_dict()["param_groups"]
        sizes = [
            [len(group["params"]) for group in each] for each in (groups, state["param_groups"])
        ]
        if sizes[0] != sizes[1]:
            raise UserError(
                f"the saved optimiser has groups of {sizes[1]} tensors, and this one of "
                f"{sizes[0]}. Restore the recipe's groups and frozen layers, or give another "
                "--exp-dir."
            )
        for group, saved, given in zip(
            groups, state["param_groups"], state.get("given", ()), strict=False
        ):
            group.update({key: saved[key] for key in saved if given.get(key) == group.get(key)})
        self.optimizer.load_state_dict({"state": state["state"], "param_groups": groups})
