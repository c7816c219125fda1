"""One call of run.sh or `nunatak run`: it checks all flags, and then runs the chosen stages."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml

from nunatak.config import Parser, as_text, flag, options_of
from nunatak.data.workdir import WorkDir
from nunatak.decoding.config import ChunkConfig
from nunatak.errors import UserError
from nunatak.recipe.find import DEFAULT_RECIPE, find_recipe, recipe_name
from nunatak.recipe.pipeline.prepare_flags import HELP_FLAGS, is_same
from nunatak.recipe.pipeline.processes import Command, call, call_unless_current
from nunatak.recipe.pipeline.run_flags import (
    DECODE_STAGE,
    EXPORT_STAGE,
    TRAIN_STAGE,
    Flags,
    RecipeScripts,
    RunConfig,
    group_flags,
    take_flags,
    value_of,
    words_of,
)
from nunatak.recipe.pipeline.training_flags import TrainingFlags
from nunatak.runtime.checkpoints.config import AverageConfig, TrustConfig, WeightsConfig
from nunatak.runtime.config_files import SHARED_CONFIGS, find_config

# These flags of stage 4 choose the weights and the chunks, so stage 5 exports the same.
_SHARED_WITH_EXPORT = tuple(options_of([WeightsConfig, AverageConfig, TrustConfig, ChunkConfig]))


def _announce(stage: int, title: str) -> None:
    print(f"== Stage {stage}: {title}", file=sys.stderr, flush=True)


class Pipeline:
    def __init__(self, argv: Sequence[str], *, in_checkout: bool) -> None:
        split = argv.index("--") if "--" in argv else len(argv)
        later_flags = group_flags(argv[split + 1 :])
        # train.py has these flags too, and on either side of `--` they apply to every stage.
        own = words_of(take_flags(later_flags, ("work_dir", "config", "world_size")))
        words = [word for word in argv[:split] if word not in HELP_FLAGS]
        given, others = Parser([RunConfig], None).read_known([*words, *own])
        self._config = config = RunConfig(**given)
        self._stages = config.stages()
        home = find_recipe(config.recipe or DEFAULT_RECIPE) if in_checkout else Path.cwd()
        self._work = WorkDir(config.work_dir or home)
        remembered = self._work.remembered()
        self._recipe = find_recipe(config.recipe or remembered.get("recipe") or DEFAULT_RECIPE)
        self._scripts = scripts = RecipeScripts(self._recipe)
        if len(words) < split:
            print(scripts.help("./run.sh" if in_checkout else "nunatak run", "--help-all" in argv))
            sys.exit(0)

        self._is_same_recipe = remembered.get("recipe") == recipe_name(self._recipe)
        if not (config.recipe or config.corpus_dir or self._is_same_recipe):
            given.setdefault("demo", True)
        for name in ("corpus_dir", "demo", "method", "avg"):
            others += [flag(name), as_text(given[name])] if given.get(name) is not None else []
        self._prepare_flags = group_flags(others)
        self._decode_flags = scripts.route(
            self._prepare_flags, later_flags, self._work, self._stages
        )
        self._refuse_idle_flags(later_flags)
        self._choose_config(remembered.get("config") if self._is_same_recipe else None)
        self._is_other_recipe = bool(remembered) and not self._is_same_recipe
        clears = list(argv[split:]) == ["--"]
        self._training = TrainingFlags(self._work, scripts, later_flags, clears=clears)
        self._has_new_flags = bool(later_flags or config.world_size)

    def _refuse_idle_flags(self, training_flags: Flags) -> None:
        exported = _SHARED_WITH_EXPORT if EXPORT_STAGE in self._stages else ()
        if exported and not self._scripts.task.exports:
            raise UserError(f"only recognisers can be exported. Use --stop-stage {DECODE_STAGE}.")
        if exported and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise UserError(f"stage {EXPORT_STAGE} needs onnx: pip install onnx onnxruntime")
        if training_flags and self._stages[-1] < TRAIN_STAGE:
            name = words_of(training_flags)[0]
            raise UserError(f"{name} is for training, and --stop-stage ends before it.")
        idle = [name for name in self._decode_flags if name not in exported]
        if idle and DECODE_STAGE not in self._stages:
            raise UserError(
                f"{flag(idle[0])} is for stage {DECODE_STAGE}, which does not run. Leave the flag "
                "out, or change --stage or --stop-stage."
            )

    def _choose_config(self, remembered: str | None) -> None:
        name = self._config.config or remembered
        path = find_config(name, self._recipe / "conf") if name else None
        self._users_config = path if path and path.stem != name else None
        self._config_name = str(self._users_config or name or "")
        self._config_flags = ["--config", self._config_name] if name else []
        self._is_new_config = not is_same(self._config_name, remembered or "")

    def _script(self, name: str, *flags: str) -> Command:
        program = "bash" if name.endswith(".sh") else sys.executable
        return [program, self._recipe / name, "--work-dir", self._work.root, *flags]

    def _train(self, *flags: str, shown: bool = True) -> str:
        training, config = self._training, self._config_flags
        ranks = ["--world-size", str(self._config.world_size)] if self._config.world_size else []
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            if training.kept_settings:
                yaml.safe_dump(training.kept_settings, file)
                config = ["--config", file.name]
            command = self._script("train.py", *ranks, *config, *training.words(), *flags)
            return call(command, shown=shown, folder=training.record.folder)

    def run(self) -> None:
        stages, training = self._stages, self._training
        if TRAIN_STAGE in stages and not (self._is_new_config or self._is_other_recipe):
            training.keep_other_run(lambda: self._train("--print-config", shown=False))
        if training.one_off.keys() & {"print_config", "help", "help_all", "h"}:
            self._train()
            return
        if stages[-1] >= TRAIN_STAGE:  # A typo must not wait for hours of earlier stages.
            if self._has_new_flags or (self._users_config and stages[0] < TRAIN_STAGE):
                self._train("--print-config", shown=False)
            if self._decode_flags and DECODE_STAGE in stages[1:]:
                self._check_decode_flags()
            training.announce()
        # A trained model's flags are replaced only once training has started with the new ones.
        if TRAIN_STAGE in stages and not training.has_model:
            training.save()
        self._prepare()
        if self._is_new_config and training.has_model and not self._has_new_flags:
            training.save()  # The model's own settings must not override this config later.
        if TRAIN_STAGE in stages:
            _announce(TRAIN_STAGE, "train")
            with training.saved_if_used():
                self._train()
        if (trusted := training.users_model) and "trust_model" in self._scripts.evaluating:
            self._decode_flags.setdefault("trust_model", ["--trust-model", trusted])
        if DECODE_STAGE in stages and self._scripts.task.evaluation_script:
            self._evaluate()
        if EXPORT_STAGE in stages:
            self._export()

    def _prepare(self) -> None:
        has_script = self._scripts.has_prepare_script
        if self._stages[0] < TRAIN_STAGE and has_script:
            limits = ["--stage", str(self._stages[0]), "--stop-stage", str(self._stages[-1])]
            flags = [*self._config_flags, *limits, *words_of(self._prepare_flags)]
            call(self._script("prepare.sh", *flags))
        elif not self._is_other_recipe and (self._is_same_recipe or not has_script):
            self._work.remember({"recipe": recipe_name(self._recipe), "config": self._config_name})

    def _decode_command(self) -> Command:
        task, training = self._scripts.task, self._training
        shared = [*task.evaluation_inherits, *options_of([self._scripts.module.Options])]
        flags = words_of(take_flags(dict(training.record.flags), shared) | self._decode_flags)
        return self._script(
            task.evaluation_script, *self._config_flags, *training.exp_flags, *flags
        )

    def _check_decode_flags(self) -> None:
        call([*self._decode_command(), "--print-config"], shown=False)
        for name in self._decode_flags.keys() & {"hotwords", "lm", "rescoring_lm", "text_file"}:
            path = Path(value_of(self._decode_flags[name])).expanduser().absolute()
            # Stage 2 may be about to write a language model into data/.
            if not (path.exists() or path.name == "none" or self._work.data in path.parents):
                raise UserError(f"{path}: there is no such file. Check {flag(name)}.")

    def _evaluate(self) -> None:
        name, data = Path(self._scripts.task.evaluation_script).stem, self._work.data
        _announce(DECODE_STAGE, name)
        inputs = [*data.glob("*/*.gz"), *data.glob("lm/*"), *self._recipe.glob("*.py")]
        folders, named = (
            [self._recipe / "conf", SHARED_CONFIGS],
            [self._work.remembered().get("lm")],
        )
        if self._users_config:  # It may have a base beside it, and name files such as hotwords.
            folders.append(self._users_config.parent)
            named += self._users_config.read_text(errors="replace").split()
        inputs += [path for folder in folders for path in folder.glob("*.yaml")]
        inputs += [Path(word) for word in named if word and os.path.isfile(word)]
        report = self._training.exp_dir / "report.html"
        call_unless_current(
            name, self._decode_command(), report, inputs, self._scripts.task.result_lines
        )

    def _export(self) -> None:
        _announce(EXPORT_STAGE, "export")
        exp_dir, weights = (
            self._training.exp_dir,
            take_flags(self._decode_flags, _SHARED_WITH_EXPORT),
        )
        command = [sys.executable, "-P", "-m", "nunatak", "export", "--exp-dir", str(exp_dir)]
        command += ["--int8", str(self._config.int8), *words_of(weights)]
        call_unless_current("export", command, exp_dir / "export")
