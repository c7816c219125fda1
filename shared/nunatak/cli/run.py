"""Runs a recipe's stages, from the download to an error rate or to speech.

The stages are 0 download, 1 manifests and features, 2 tokens and language model, 3 train, 4 decode
or synthesise, and on request 5 export. The flags of decode.py and synthesize.py work here too. The
flags of train.py go after `--`. For all of those, see the --help of the scripts.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from nunatak.cli import run_stages
from nunatak.cli.run_flags import (
    DECODE_STAGE,
    EXPORT_STAGE,
    TRAIN_STAGE,
    Flags,
    RunConfig,
    check_prepared_with,
    group_flags,
    is_same,
    print_help,
    route_flags,
    take_flags,
    value_of,
    words_of,
)
from nunatak.cli.run_memory import TrainingFlags
from nunatak.config import Parser, flag, options_of
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError, report_errors
from nunatak.recipe.find import DEFAULT_RECIPE, find_recipe, load_datamodule, recipe_name
from nunatak.runtime.config_files import SHARED_CONFIGS, find_config

# Stage 4 must know these flags of train.py too, as it must those of the recipe's data module.
_SHARED_WITH_SYNTHESIS = ("manifest_dir", "device")
_SHARED_WITH_DECODE = (*_SHARED_WITH_SYNTHESIS, "lang_dir", "num_workers")
# These flags of stage 4 choose the weights and the chunks, so stage 5 exports the same.
_SHARED_WITH_EXPORT = (
    "checkpoint",
    "epoch",
    "avg",
    "use_averaged_model",
    "chunk_size",
    "left_context_frames",
)


class Pipeline:
    """One call of `nunatak run`. It checks all flags first, and then runs the chosen stages."""

    def __init__(self, argv: Sequence[str], *, in_checkout: bool) -> None:
        split = argv.index("--") if "--" in argv else len(argv)
        later_flags = group_flags(argv[split + 1 :])
        # train.py has these flags too, and on either side of `--` they are for every stage.
        own = words_of(take_flags(later_flags, ("work_dir", "config", "world_size")))
        helps = [word for word in argv[:split] if word in ("-h", "--help")]
        words = [word for word in argv[:split] if word not in helps]
        given, others = Parser([RunConfig], None).read_known([*words, *own])
        self._config = config = RunConfig(**given)
        others += [f"--{name}={given[name]}" for name in ("method", "avg") if given.get(name)]
        self._stages, self._prepare_flags = config.stages(), group_flags(others)
        home = find_recipe(config.recipe or DEFAULT_RECIPE) if in_checkout else Path.cwd()
        self._work = WorkDir(config.work_dir or home)
        remembered = self._work.remembered()
        self._recipe = find_recipe(config.recipe or remembered.get("recipe") or DEFAULT_RECIPE)
        if helps:
            print_help(self._recipe, __doc__, "./run.sh" if in_checkout else "nunatak run")
            sys.exit(0)
        self._decode_flags = route_flags(
            self._recipe, self._prepare_flags, later_flags, self._work, self._stages
        )
        self._is_same_recipe = remembered.get("recipe") == recipe_name(self._recipe)
        self._is_other_recipe = bool(remembered) and not self._is_same_recipe
        self._choose_corpus()
        self._choose_config(remembered.get("config") if self._is_same_recipe else None)
        self._refuse_idle_flags(later_flags)
        clears = list(argv[split:]) == ["--"]
        self._training = TrainingFlags(self._work, self._recipe, later_flags, clears=clears)
        self._has_new_flags = bool(later_flags or config.world_size)

    def _refuse_idle_flags(self, training_flags: Flags) -> None:
        if (load_datamodule(self._recipe).task == "tts") and EXPORT_STAGE in self._stages:
            raise UserError(f"only recognisers can be exported. Use --stop-stage {DECODE_STAGE}.")
        for package in ("onnx", "onnxruntime") if EXPORT_STAGE in self._stages else ():
            if importlib.util.find_spec(package) is None:  # This must not wait for the training.
                raise UserError(
                    f"stage {EXPORT_STAGE} needs {package}: pip install onnx onnxruntime"
                )
        if training_flags and self._stages[-1] < TRAIN_STAGE:
            name = words_of(training_flags)[0]
            raise UserError(f"{name} is for training, and --stop-stage ends before it.")
        exported = _SHARED_WITH_EXPORT if EXPORT_STAGE in self._stages else ()
        idle = [name for name in self._decode_flags if name not in exported]
        if idle and DECODE_STAGE not in self._stages:
            raise UserError(
                f"{flag(idle[0])} is for stage {DECODE_STAGE}, which does not run. Leave the flag "
                "out, or change --stage or --stop-stage."
            )

    def _choose_corpus(self) -> None:
        config, demo = self._config, self._config.demo
        if demo is None and not (config.recipe or config.corpus_dir or self._is_same_recipe):
            demo = True
        if demo is not None:
            self._prepare_flags["demo"] = ["--demo", str(demo).lower()]
        if config.corpus_dir:
            self._prepare_flags["corpus_dir"] = ["--corpus-dir", str(config.corpus_dir)]

    def _choose_config(self, remembered: str | None) -> None:
        name, conf_dir = self._config.config or remembered, self._recipe / "conf"
        path = find_config(name, conf_dir) if name else None
        self._is_users_config = path is not None and path.stem != name
        self._config_name = str(path) if self._is_users_config else name
        self._config_flags = ["--config", self._config_name] if self._config_name else []
        self._is_new_config = not is_same(self._config_name or "", remembered or "")
        self._config_folders = {conf_dir, SHARED_CONFIGS, path.parent if path else conf_dir}

    def _script(self, name: str, *flags: str) -> run_stages.Command:
        return [sys.executable, self._recipe / name, "--work-dir", self._work.root, *flags]

    def _train(self, *flags: str, captures: bool = False) -> str:
        ranks = ["--world-size", str(self._config.world_size)] if self._config.world_size else []
        command = self._script("train.py", *ranks, *self._training.words(self._config_flags))
        folder = self._training.record.folder
        return run_stages.call([*command, *flags], captures=captures, folder=folder)

    def run(self) -> None:
        stages, training = self._stages, self._training
        if stages[0] >= TRAIN_STAGE:
            check_prepared_with(self._prepare_flags, self._work)
        if self._is_new_config or self._is_other_recipe:
            training.record.kept = {}
        elif TRAIN_STAGE in stages:
            training.keep_other_run(lambda: self._train("--print-config", captures=True))
        if training.one_off.keys() & {"print_config", "help", "h"}:
            self._train()
            return
        if stages[-1] >= TRAIN_STAGE:
            if self._has_new_flags or (self._is_users_config and stages[0] < TRAIN_STAGE):
                self._train("--print-config", captures=True)  # A typo must not wait for stage 1.
            if self._decode_flags and DECODE_STAGE in stages[1:]:
                self._check_decode_flags()
            training.announce()
        # A trained model's flags are replaced only once training has started with the new ones.
        if TRAIN_STAGE in stages and not training.has_model:
            training.save()
        self._prepare()
        if self._is_new_config and training.has_model and not self._has_new_flags:
            training.save()  # The model's own settings must not win over this config later.
        if TRAIN_STAGE in stages:
            print(f"== Stage {TRAIN_STAGE}: train", file=sys.stderr, flush=True)
            with training.saved_if_used():
                self._train()
        if words := training.record.flags.get("model"):  # The user has named this code.
            file = Path(training.record.folder, model := value_of(words))
            is_file = model.rpartition(":")[0].endswith(".py") and model[0] != "~"
            os.environ.setdefault("NUNATAK_TRUST_MODEL", str(file) if is_file else model)
        if DECODE_STAGE in stages:
            self._evaluate()
        if EXPORT_STAGE in stages:
            print(f"== Stage {EXPORT_STAGE}: export", file=sys.stderr, flush=True)
            weights = words_of(take_flags(self._decode_flags, _SHARED_WITH_EXPORT))
            run_stages.export(training.exp_dir, ["--int8", str(self._config.int8), *weights])

    def _prepare(self) -> None:
        if self._stages[0] < TRAIN_STAGE:
            limits = ["--stage", str(self._stages[0]), "--stop-stage", str(self._stages[-1])]
            flags = [*self._config_flags, *limits, *words_of(self._prepare_flags)]
            run_stages.call(["bash", *self._script("prepare.sh", *flags)[1:]])
        elif self._config_name and self._is_new_config and self._is_same_recipe:
            self._work.remember({"config": self._config_name})

    def _decode_command(self) -> run_stages.Command:
        is_speech, training = (load_datamodule(self._recipe).task == "tts"), self._training
        names = [*(_SHARED_WITH_SYNTHESIS if is_speech else _SHARED_WITH_DECODE)]
        if training.record.flags:
            names += options_of([load_datamodule(self._recipe).Options])
        flags = words_of(take_flags(dict(training.record.flags), names) | self._decode_flags)
        script = "synthesize.py" if is_speech else "decode.py"
        return self._script(script, *self._config_flags, *training.exp_flags, *flags)

    def _check_decode_flags(self) -> None:
        """Find a mistake now, and not after hours of training."""
        run_stages.call([*self._decode_command(), "--print-config"], captures=True)
        for name in self._decode_flags.keys() & {"hotwords", "lm", "rescoring_lm", "text_file"}:
            path = Path(value_of(self._decode_flags[name])).expanduser().absolute()
            # Stage 2 may be about to write a language model into data/.
            if not (path.exists() or path.name == "none" or self._work.data in path.parents):
                raise UserError(f"{path}: there is no such file. Check {flag(name)}.")

    def _evaluate(self) -> None:
        is_speech, data = (load_datamodule(self._recipe).task == "tts"), self._work.data
        name = "synthesize" if is_speech else "decode"
        print(f"== Stage {DECODE_STAGE}: {name}", file=sys.stderr, flush=True)
        inputs = [*data.glob("*/*.gz"), *data.glob("lm/*"), *self._recipe.glob("*.py")]
        inputs += [path for folder in self._config_folders for path in folder.glob("*.yaml")]
        named = [self._work.remembered().get("lm", "")]
        named.append(os.environ.get("NUNATAK_TRUST_MODEL", "").rpartition(":")[0])
        if self._is_users_config:  # It may name files too, such as hotwords.
            named += Path(self._config_flags[1]).read_text(errors="replace").split()
        inputs += [Path(word) for word in named if os.path.isfile(word)]
        run_stage = run_stages.synthesize if is_speech else run_stages.decode
        run_stage(self._decode_command(), self._training.exp_dir, inputs)


def main(argv: Sequence[str], *, in_checkout: bool = False) -> int:
    Pipeline(argv, in_checkout=in_checkout).run()
    return 0


if __name__ == "__main__":
    with report_errors():
        sys.exit(main(sys.argv[1:], in_checkout=True))
