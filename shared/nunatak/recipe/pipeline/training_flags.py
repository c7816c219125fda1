"""The training flags of run.sh, remembered for each `exp/` so that a rerun keeps its model."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from nunatak.config import flag
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.files import digest, try_writing
from nunatak.recipe.find import recipe_name
from nunatak.recipe.pipeline.run_flags import Flags, RecipeScripts, take_flags, value_of, words_of
from nunatak.runtime.user_code import is_import_path
from nunatak.training.checkpointing.history import has_diverged, trained_config

# These say what one call is to do, or where it runs, and would be wrong in the next call.
ONE_OFF_FLAGS = (
    "start_epoch",
    "reset_optimizer",
    "profile",
    "print_config",
    "if_changed",
    "use_multi_node",
    "master_port",
    "local_rank",
    "help",
    "help_all",
    "h",
)
# A diverged run's error advises one of these, which must not clear the run's other flags.
_RESCUE_FLAGS = {"lr", "base_lr", "lr_factor"}
_FOLDER_FLAGS = ("manifest_dir", "lang_dir", "compile_cache")


@dataclass
class RunRecord:
    """What one `exp/` folder was last trained with, beyond its config."""

    flags: Flags = field(default_factory=dict)
    folder: str = ""  # The base of relative paths in the flags.
    seen: str = ""  # A digest of exp/config.yaml, if these flags produced it.


class TrainingFlags:
    """The flags for train.py in one call: the remembered ones, and those after `--`.

    Flags that can change the model replace all remembered ones, as does a `--` with nothing after
    it. Other flags, such as `--num-workers`, are added to the remembered ones, as is a learning
    rate after a divergence.
    """

    def __init__(
        self, work: WorkDir, scripts: RecipeScripts, given: Flags, *, clears: bool
    ) -> None:
        self._work, self._options = work, scripts.training
        self._recipe = recipe_name(scripts.recipe)
        self.kept_settings: dict[str, Any] = {}  # If set, these replace the config.
        stored = self._read()
        given = dict(given)
        self.one_off = take_flags(given, ONE_OFF_FLAGS)
        for name, words in take_flags(given, ("exp_dir", *_FOLDER_FLAGS)).items():
            given[name] = [flag(name), str(Path(value_of(words)).expanduser().absolute())]
        exp_flag = given.pop("exp_dir", None)
        changing = {name for name in given if not self._leaves_model_alone(name)}
        if has_diverged(Path(exp_flag[1]) if exp_flag else work.root / stored["exp_dir"]):
            changing -= _RESCUE_FLAGS
        self._is_replaced = clears or bool(changing)
        last_exp = "exp" if self._is_replaced else stored["exp_dir"]
        self.exp_dir = Path(exp_flag[1]) if exp_flag else work.root / last_exp
        self.record = RunRecord(**stored["runs"].get(self._exp_name, {}))
        if self._is_replaced or not os.path.isdir(self.record.folder):
            self.record.folder = str(Path.cwd())
        if self._is_replaced:
            self.record.flags = {}
        self._recalled = {n: words for n, words in self.record.flags.items() if n not in given}
        if not exp_flag and last_exp != "exp":
            self._recalled["exp_dir"] = self.exp_flags
        self.record.flags |= given

    def _read(self) -> dict[str, Any]:
        stored = self._work.stored().get("train", {})
        if stored.get("recipe") != self._recipe:
            return {"exp_dir": "exp", "runs": {}}
        try:  # Users may edit the file.
            for record in stored["runs"].values():
                shlex.join([stored["exp_dir"], *words_of(RunRecord(**record).flags)])
        except (KeyError, TypeError, AttributeError):
            raise UserError(
                f'{self._work.memory}: its section "train" is damaged. Delete that section, and '
                "give the training flags again."
            ) from None
        return stored

    @property
    def exp_flags(self) -> list[str]:
        return [] if self._exp_name == "exp" else ["--exp-dir", str(self.exp_dir)]

    @property
    def _exp_name(self) -> str:
        """Relative to the work folder if inside it, so that a copy of the folder has its own."""
        root = self._work.root
        return str(self.exp_dir.relative_to(root) if root in self.exp_dir.parents else self.exp_dir)

    @property
    def has_model(self) -> bool:
        return any(self.exp_dir.glob("*.pt"))

    @property
    def users_model(self) -> str:
        """The `file.py:Class` that the user has named with --model, which later stages may run."""
        words = self.record.flags.get("model")
        if not (words and is_import_path(model := value_of(words))):
            return ""
        is_relative = ".py:" in model and not model.startswith("~")
        return str(Path(self.record.folder, model)) if is_relative else model

    def _leaves_model_alone(self, name: str) -> bool:
        return name in self._options and self._options[name].metadata["scope"] != "result"

    def keep_other_run(self, print_config: Callable[[], str]) -> None:
        """Keep the settings of a model that was not trained with the remembered flags.

        That is so if train.py was called by hand, or by a release that remembered nothing.
        """
        is_ours = digest(trained_config(self.exp_dir)) == self.record.seen
        if self._is_replaced or is_ours or not self.has_model:
            return
        path = self.exp_dir / "config.yaml"
        try:
            trained = dict(yaml.safe_load(trained_config(self.exp_dir)) or {})
        except (yaml.YAMLError, TypeError, ValueError):
            raise UserError(f"{path} is damaged. Give the training flags after `--`.") from None
        wanted = yaml.safe_load(print_config()) if trained else {}
        changed = [key for key in trained if trained[key] != wanted.get(key, trained[key])]
        if all(self._leaves_model_alone(key.replace("-", "_")) for key in changed):
            return
        if "model" in changed and ":" in str(trained["model"]):  # Only the user may name code.
            raise UserError(
                f"{path} is of the model {trained['model']}, and resuming would run that code. "
                "Give the run's training flags after `--` once more, with --model."
            )
        self.kept_settings = {key: value for key, value in trained.items() if key != "start-epoch"}
        stale = [name for name in self._recalled if name.replace("_", "-") in trained]
        take_flags(self.record.flags, stale)
        take_flags(self._recalled, stale)

    def words(self) -> list[str]:
        flags = {"if_changed": ["--if-changed", "restart"], **self.record.flags, **self.one_off}
        return [*self.exp_flags, *words_of(flags)]

    def announce(self) -> None:
        used = [f"the settings in {self.exp_dir / 'config.yaml'}"] if self.kept_settings else []
        if self._recalled:
            used.append(f"the remembered training flags {shlex.join(words_of(self._recalled))}")
        if used:
            advice = "Training flags after `--` replace them, and `--` alone clears them."
            print(f"Using {' and '.join(used)}. {advice}", file=sys.stderr, flush=True)

    @contextmanager
    def saved_if_used(self) -> Iterator[None]:
        """Save the flags after the training in this block, unless it failed before it began."""
        before = trained_config(self.exp_dir)
        try:
            yield
        except BaseException:
            if trained_config(self.exp_dir) != before:
                self.save()
            raise
        self.save()

    def save(self) -> None:
        self.record.seen = "" if self.kept_settings else digest(trained_config(self.exp_dir))
        runs = self._read()["runs"] | {self._exp_name: asdict(self.record)}
        stored = {"recipe": self._recipe, "exp_dir": self._exp_name, "runs": runs}
        with try_writing(self._work.memory):  # A run elsewhere may share a read-only data/.
            self._work.store("train", stored)
