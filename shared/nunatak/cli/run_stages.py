"""Calls the scripts of `nunatak run`, and skips a decode or an export that is up to date."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from nunatak.evaluation.results import result_line
from nunatak.files import Stamp, file_state, read_records, write_text
from nunatak.inference.synthesis import results as synthesis
from nunatak.recipe.find import script_environment
from nunatak.runtime.ranks.process import STOP_SIGNALS, die_with_parent

Command = Sequence[str | Path]


def call(command: Command, *, captures: bool = False, folder: str | None = None) -> str:
    """Run a script in `folder`. Signals go on to it, and its failure ends the run.

    With `captures`, its standard output is returned and not shown.
    """
    parent = os.getpid()
    child = subprocess.Popen(
        [str(word) for word in command],
        cwd=folder,
        env=script_environment(),
        stdout=subprocess.PIPE if captures else None,
        preexec_fn=lambda: die_with_parent(parent),
    )
    signals: list[int] = []

    def forward(number: int, _frame: object) -> None:
        signals.append(number)
        child.terminate()

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    output, status = child.communicate()[0], child.returncode
    if status < 0 and not signals:
        print(f"error: {command[1]} was ended by {signal.Signals(-status).name}.", file=sys.stderr)
    if status or signals:
        sys.exit(status if status > 0 else 128 + (signals[0] if signals else -status))
    return os.fsdecode(output or b"")


def _stamp(path: Path, command: Command, inputs: Iterable[Path]) -> Stamp:
    """A stage is redone if its command, a checkpoint, an input or a file that it names changes."""
    files = [*inputs, *(p for p in path.parent.glob("*.pt") if "-avg-" not in p.name)]
    for word in map(str, command[1:]):
        named = Path(os.path.expanduser(word.partition("=")[2] if word[:2] == "--" else word))
        files += [named] if os.path.isfile(named) else _stored_in(named)
    return Stamp(path, command, {str(file): file_state(file) for file in files})


def _stored_in(folder: Path) -> list[Path]:
    """List the manifests, language models and weights in a folder that a flag may name."""
    paths = folder.iterdir() if os.path.isdir(folder) else ()
    return [path for path in paths if path.suffix in (".gz", ".arpa", ".safetensors", ".bin")]


def synthesize(command: Command, exp_dir: Path, inputs: Iterable[Path]) -> None:
    stamp = _stamp(exp_dir / ".synthesize.done", command, inputs)
    folder, report = exp_dir / synthesis.FOLDER, exp_dir / "report.html"
    if stamp.is_current():
        print(f"Synthesised already; see {report}", file=sys.stderr)
        print(*map(synthesis.result_line, synthesis.read_results(exp_dir)), sep="\n")
        return
    before = file_state(folder / "results.jsonl")
    call(command)
    if file_state(folder / "results.jsonl") != before:  # Speaking a user's text leaves no result.
        sets = [result["set"] for result in synthesis.read_results(exp_dir)]
        sounds = [path for name in sets for path in folder.glob(f"{name}/*.wav")]
        stamp.write([report, folder / "results.jsonl", *sounds])


def decode(command: Command, exp_dir: Path, inputs: Iterable[Path]) -> None:
    stamp, printed = _stamp(exp_dir / ".decode.done", command, inputs), exp_dir / ".decode.txt"
    if stamp.is_current():
        print(f"Decoded already; see {exp_dir / 'report.html'}", file=sys.stderr)
        print(printed.read_text(encoding="utf-8"), end="")
        return
    before = len(read_records(exp_dir / "results.jsonl"))
    call(command)
    if results := read_records(exp_dir / "results.jsonl")[before:]:
        write_text(printed, "".join(result_line(result) + "\n" for result in results))
        kept = [exp_dir / "report.html", exp_dir / "results.jsonl", printed]
        stamp.write([*kept, *(exp_dir / result["recogs"] for result in results)])


def export(exp_dir: Path, flags: Sequence[str]) -> None:
    command = [sys.executable, "-P", "-m", "nunatak", "export", "--exp-dir", str(exp_dir), *flags]
    stamp, folder = _stamp(exp_dir / ".export.done", command, ()), exp_dir / "export"
    if stamp.is_current():
        print(f"Exported already; see {folder}", file=sys.stderr)
        return
    call(command)
    stamp.write([folder / "tokens.txt", *folder.glob("*.onnx")])
