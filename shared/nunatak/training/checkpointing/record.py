"""What a run writes about itself in `exp/`: its config, its inputs and its history."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nunatak.data.batching.train_data import TrainData
from nunatak.data.run import Folders
from nunatak.files import digest, json_line, try_writing, write_text
from nunatak.files.ownership import is_foreign
from nunatak.reporting.media import MEDIA_LOG
from nunatak.runtime.checkpoints.provenance import provenance
from nunatak.tasks.base import Task
from nunatak.training.checkpointing.history import (
    HISTORY_NAME,
    config_header,
    describe_changes,
    extended,
    parts_of,
)
from nunatak.training.config import InitConfig
from nunatak.training.setup import TrainSetup

logger = logging.getLogger(__name__)


def files_to_write(setup: TrainSetup) -> list[Path]:
    """The run's output files other than checkpoints, to check for users' files in the way."""
    exp, given = setup.exp, setup.settings[Folders].config
    paths = [exp / "inputs.json", exp / HISTORY_NAME, exp / "metrics.jsonl", exp / MEDIA_LOG]
    if setup.train.log_cut_ids:
        paths += exp.glob("cuts-rank-*.jsonl")
    # A user may keep the run's config in its folder, or edit ours to resume with it.
    config = exp / "config.yaml"
    is_in_use = given and Path(given).expanduser().resolve() == config.resolve()
    return paths if is_in_use or (exp / "metrics.jsonl").exists() else [config, *paths]


class RunRecord:
    """Rank 0's record of a run that starts, or that resumes from the checkpoint `state`."""

    def __init__(
        self,
        setup: TrainSetup,
        task: Task,
        identity: Mapping[str, Any],
        state: Mapping[str, Any] | None,
    ) -> None:
        self._settings, self._folder = setup.settings, setup.exp
        now = {
            "step": state["step"] if state else 0,
            **provenance(setup.recipe, map(type, task.modules())),
            "parts": parts_of(identity) | {"task class": type(task).__name__},
            "settings": setup.settings.plain("result", "run")
            | {"world_size": setup.group.world_size},
        }
        self.history = extended(state, now)
        if state and self.history != state.get("history") and self.history[-1]["changes"]:
            logger.warning("Going on with %s.", describe_changes(self.history[-1]["changes"]))

    def write(self, data: TrainData) -> None:
        config = self._folder / "config.yaml"
        with try_writing(config):
            if is_foreign(config):
                logger.info(f"{config} is yours, and stays. {HISTORY_NAME} has the settings.")
            else:
                write_text(config, config_header(self.history) + self._settings.to_yaml())
            write_text(self._folder / "inputs.json", json_line(self._inputs(data)))
        self._write_history(self.history)

    def note_divergence(self, step: int) -> None:
        """The note lasts until training starts again."""
        self._write_history([*self.history, {"step": step, "diverged": True}])

    def _write_history(self, entries: list[dict[str, Any]]) -> None:
        with try_writing(path := self._folder / HISTORY_NAME):
            write_text(path, "".join(map(json_line, entries)))

    def _inputs(self, data: TrainData) -> dict[str, str | None]:
        """What distinguishes runs beyond their configs, for `nunatak compare`."""
        start = self._settings[InitConfig].init_from
        if start and not start.exists():  # a Hub name, which the flag's parser made absolute
            start = Path(os.path.relpath(start))
        return {
            "init-from": str(start) if start else None,
            "training data": f"{data.summary()}, {digest(data.identity())[:6]}",
        }
