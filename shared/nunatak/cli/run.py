"""`nunatak run` and `./run.sh`: a recipe's stages, from download to error rate or to speech.

Stages: 0 download, 1 manifests and features, 2 tokens and language model, 3 train, 4 decode or
synthesise, and on request 5 export.
Other flags go to the recipe's prepare.sh, and those after `--` to its train.py.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from nunatak.config import Parser, option
from nunatak.config_files import SHARED_CONFIGS, find_config
from nunatak.data.workdir import WorkDir
from nunatak.decoding.results import result_line
from nunatak.errors import UserError, report_errors
from nunatak.files import Stamp, file_state, read_records, write_text
from nunatak.ranks.process import STOP_SIGNALS, die_with_parent
from nunatak.recipe.find import DEFAULT_RECIPE, find_recipe, is_tts, recipe_name, script_environment
from nunatak.synthesis import results as synthesis

TRAIN_STAGE, DECODE_STAGE, EXPORT_STAGE = 3, 4, 5
# Flags after `--` that say where things are, which decoding must know too.
_SHARED_WITH_SYNTHESIS = ("--exp-dir", "--manifest-dir", "--device")
_SHARED_WITH_DECODE = (*_SHARED_WITH_SYNTHESIS, "--lang-dir", "--num-workers")


@dataclass(frozen=True)
class RunConfig:
    """Run."""

    recipe: str | None = option(None, "A name or a folder (default: the librispeech demo)")
    stage: int = option(0, "First stage", at_least=-1, at_most=EXPORT_STAGE)
    stop_stage: int | None = option(None, "Last stage (default: 4); 5 exports", at_least=0)
    demo: bool | None = option(None, "Use a small synthetic corpus")
    corpus_dir: Path | None = option(None, "The unpacked corpus; skips the download")
    work_dir: Path | None = option(None, "Gets data/ and exp/, and remembers these flags")
    world_size: int | None = option(None, "Ranks to train with, one per GPU", at_least=1)
    config: str | None = option(None, "tiny, small, large or a YAML file")
    int8: bool = option(False, "In stage 5, also write a model with 8-bit weights")


def _call(command: Sequence[str | Path], *, quiet: bool = False) -> None:
    """Run a stage's script. Signals go on to it, and its failure ends the run."""
    parent = os.getpid()
    child = subprocess.Popen(
        [str(word) for word in command],
        env=script_environment(),
        stdout=subprocess.DEVNULL if quiet else None,
        preexec_fn=lambda: die_with_parent(parent),
    )
    signals: list[int] = []

    def forward(number: int, _frame: object) -> None:
        signals.append(number)
        child.terminate()

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    status = child.wait()
    if status < 0 and not signals:
        print(f"error: {command[1]} was ended by {signal.Signals(-status).name}.", file=sys.stderr)
    if status or signals:
        sys.exit(status if status > 0 else 128 + (signals[0] if signals else -status))


def _pairs(words: Sequence[str]) -> dict[str, str]:
    """Each `--flag value` or `--flag=value`."""
    split = [
        part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])
    ]
    pairs = zip(split, [*split[1:], ""], strict=False)
    return {name.replace("_", "-"): value for name, value in pairs if name[:2] == "--"}


def _check_prepared_with(flags: Sequence[str], work: WorkDir) -> None:
    """When no preparation runs, a flag for it must only repeat what was done."""
    remembered = work.remembered()
    if flags and not flags[0].startswith("--"):
        raise UserError(f"unknown argument {flags[0]}. See --help.")
    for flag, value in _pairs(flags).items():
        name = flag[2:].replace("-", "_")
        if name not in (*remembered, "demo", "corpus_dir", "num_jobs"):
            raise UserError(f"unknown flag {flag}. Flags for train.py go after `--`; see --help.")
        before = remembered.get(name, value)
        same_folder = name.endswith("_dir") and Path(before).resolve() == Path(value).resolve()
        if before != value and not same_folder:
            raise UserError(
                f"{work.data} was not prepared with {flag} {value}. Start from --stage 0, or leave "
                "the flag out."
            )


def _input_states(work: WorkDir, exp_dir: Path, config: Path | None) -> dict[str, object]:
    inputs = [*exp_dir.glob("*.pt"), *work.data.glob("*/*.gz"), *work.data.glob("lm/*"), config]
    return {str(p): file_state(p) for p in inputs if p and "-avg-" not in p.name}


def _synthesize(
    command: list[str | Path], work: WorkDir, exp_dir: Path, config: Path | None
) -> None:
    stamp = Stamp(exp_dir / ".synthesize.done", command, _input_states(work, exp_dir, config))
    folder, report = exp_dir / synthesis.FOLDER, exp_dir / "report.html"
    if stamp.is_current():
        print(f"Synthesised already; see {report}", file=sys.stderr)
        print(*map(synthesis.result_line, synthesis.read_results(exp_dir)), sep="\n")
        return
    _call(command)
    if results := synthesis.read_results(exp_dir):
        sounds = [path for result in results for path in folder.glob(result["set"] + "/*.wav")]
        stamp.write([report, folder / "results.jsonl", *sounds])


def _decode(command: list[str | Path], work: WorkDir, exp_dir: Path, config: Path | None) -> None:
    stamp = Stamp(exp_dir / ".decode.done", command, _input_states(work, exp_dir, config))
    printed = exp_dir / ".decode.txt"
    if stamp.is_current():
        print(f"Decoded already; see {exp_dir / 'report.html'}", file=sys.stderr)
        print(printed.read_text(encoding="utf-8"), end="")
        return
    before = len(read_records(exp_dir / "results.jsonl"))
    _call(command)
    results = read_records(exp_dir / "results.jsonl")[before:]
    if results:
        write_text(printed, "".join(result_line(result) + "\n" for result in results))
        kept = [exp_dir / "report.html", exp_dir / "results.jsonl", printed]
        stamp.write([*kept, *(exp_dir / result["recogs"] for result in results)])


def _export(exp_dir: Path, int8: bool) -> None:
    folder = exp_dir / "export"
    states = {path.name: file_state(path) for path in exp_dir.glob("*.pt")}
    stamp = Stamp(exp_dir / ".export.done", states, int8)
    if stamp.is_current():
        print(f"Exported already; see {folder}", file=sys.stderr)
        return
    flags = ["--exp-dir", str(exp_dir), "--int8", str(int8)]
    _call([sys.executable, "-P", "-m", "nunatak", "export", *flags])
    stamp.write([folder / "tokens.txt", *folder.glob("*.onnx")])


def main(argv: Sequence[str], *, in_checkout: bool = False) -> int:
    words = list(argv)
    split = words.index("--") if "--" in words else len(words)
    parser = Parser([RunConfig], __doc__, "./run.sh" if in_checkout else "nunatak run")
    given, prepare_flags = parser.read_known(words[:split])
    config, train_flags = RunConfig(**given), words[split + 1 :]
    last = max(DECODE_STAGE, config.stage) if config.stop_stage is None else config.stop_stage
    stages = range(max(config.stage, 0), min(last, EXPORT_STAGE) + 1)
    if not stages:
        raise UserError(f"--stage {config.stage} comes after --stop-stage {config.stop_stage}.")
    if config.int8 and EXPORT_STAGE not in stages:
        raise UserError(f"--int8 is for the export. Add --stop-stage {EXPORT_STAGE}.")
    if train_flags and stages[-1] < TRAIN_STAGE:
        raise UserError("the flags after `--` are for training, and --stop-stage ends before it.")

    root = config.work_dir or (
        find_recipe(config.recipe or DEFAULT_RECIPE) if in_checkout else Path.cwd()
    )
    work = WorkDir(root)
    remembered = work.remembered()
    recipe = find_recipe(config.recipe or remembered.get("recipe") or DEFAULT_RECIPE)
    if is_tts(recipe) and EXPORT_STAGE in stages:
        raise UserError(f"only recognisers can be exported. Use --stop-stage {DECODE_STAGE}.")
    if remembered.get("recipe") != recipe_name(recipe):
        remembered = {}
    demo = config.demo
    if demo is None and not (config.recipe or config.corpus_dir or remembered):
        demo = True
    if demo is not None:
        prepare_flags += ["--demo", str(demo).lower()]
    if config.corpus_dir:
        prepare_flags += ["--corpus-dir", str(config.corpus_dir)]
    config_name = config.config or remembered.get("config")
    config_path = find_config(config_name, recipe / "conf") if config_name else None
    if config_path and config_path.parent not in (recipe / "conf", SHARED_CONFIGS):
        config_name = str(config_path)
    config_flags = ["--config", config_name] if config_name else []

    place = ["--work-dir", str(root), *config_flags]
    ranks = ["--world-size", str(config.world_size)] if config.world_size else []
    train: list[str | Path] = [
        sys.executable,
        recipe / "train.py",
        *place,
        *ranks,
        "--if-changed",
        "restart",
        *train_flags,
    ]
    is_checked = (
        train_flags
        or ranks
        or (config_path and config_path.parent not in (recipe / "conf", SHARED_CONFIGS))
    )
    if is_checked and TRAIN_STAGE not in stages[:1] and stages[-1] >= TRAIN_STAGE:
        _call([*train, "--print-config"], quiet=True)  # a typo should not wait for hours of stage 1
    if stages[0] < TRAIN_STAGE:
        limits = ["--stage", str(stages[0]), "--stop-stage", str(stages[-1])]
        _call(["bash", recipe / "prepare.sh", *place, *limits, *prepare_flags])
    else:
        _check_prepared_with(prepare_flags, work)
        if config.config and config_name and remembered:
            work.remember({"config": config_name})
    if TRAIN_STAGE in stages:
        print(f"== Stage {TRAIN_STAGE}: train", file=sys.stderr, flush=True)
        _call(train)
    if model := _pairs(train_flags).get("--model"):  # the user has just named this code
        os.environ.setdefault("NUNATAK_TRUST_MODEL", model)
    wanted = _SHARED_WITH_SYNTHESIS if is_tts(recipe) else _SHARED_WITH_DECODE
    shared = {flag: value for flag, value in _pairs(train_flags).items() if flag in wanted}
    exp_dir = Path(shared.get("--exp-dir", root / "exp"))
    if DECODE_STAGE in stages:
        name, run_stage = ("synthesize", _synthesize) if is_tts(recipe) else ("decode", _decode)
        print(f"== Stage {DECODE_STAGE}: {name}", file=sys.stderr, flush=True)
        flags = [*place, *chain(*shared.items())]
        run_stage([sys.executable, recipe / f"{name}.py", *flags], work, exp_dir, config_path)
    if EXPORT_STAGE in stages:
        print(f"== Stage {EXPORT_STAGE}: export", file=sys.stderr, flush=True)
        _export(exp_dir, config.int8)
    return 0


if __name__ == "__main__":
    with report_errors():
        sys.exit(main(sys.argv[1:], in_checkout=True))
