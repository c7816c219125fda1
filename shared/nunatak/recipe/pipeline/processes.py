"""Calls the scripts of a pipeline, and skips an evaluation or an export that is up to date."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from nunatak.files import Stamp, file_state, write_text
from nunatak.recipe.find import script_environment
from nunatak.runtime.ranks.process import STOP_SIGNALS, die_with_parent

Command = Sequence[str | Path]
_DONE = {"decode": "Decoded", "synthesize": "Synthesised", "export": "Exported"}


def call(command: Command, *, shown: bool = True, folder: str | None = None) -> str:
    """Run a script in `folder`. Signals are forwarded to it, and its failure ends the run.

    If its standard output is not `shown`, it is returned.
    """
    parent = os.getpid()
    child = subprocess.Popen(
        [str(word) for word in command],
        cwd=folder,
        env=script_environment(),
        stdout=None if shown else subprocess.PIPE,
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


def _files_named_by(command: Command) -> Iterable[Path]:
    """The files among a command's words, and the manifests, LMs and weights in its folders."""
    for word in map(str, command[1:]):
        value = word.partition("=")[2] if word.startswith("--") else word
        named = Path(os.path.expanduser(value.rpartition(":")[0] if ".py:" in value else value))
        if os.path.isfile(named):
            yield named
        elif value and os.path.isdir(named):
            suffixes = (".gz", ".arpa", ".safetensors", ".bin")
            yield from (path for path in named.iterdir() if path.suffix in suffixes)


def call_unless_current(
    name: str,
    command: Command,
    result: Path,
    inputs: Iterable[Path] = (),
    result_lines: Callable[[Path], Iterable[str]] = lambda exp: (),
) -> None:
    """Run a stage that writes `result` in exp/, or else repeat the lines that it added last time.

    It runs again if its command, a checkpoint, an input or a file that it wrote has changed.
    """
    exp_dir = result.parent
    checkpoints = (path for path in exp_dir.glob("*.pt") if "-avg-" not in path.name)
    states = {str(p): file_state(p) for p in (*inputs, *checkpoints, *_files_named_by(command))}
    stamp, printed = Stamp(exp_dir / f".{name}.done", command, states), exp_dir / f".{name}.txt"
    if stamp.is_current():
        print(f"{_DONE.get(name, 'Evaluated')} already; see {result}", file=sys.stderr)
        print(os.fsdecode(printed.read_bytes()), end="")
        return
    before = {path: file_state(path) for path in exp_dir.rglob("[!.]*")}
    earlier = list(result_lines(exp_dir))
    call(command)
    written = [path for path in exp_dir.rglob("[!.]*") if file_state(path) != before.get(path)]
    if result in written:  # Synthesis of a user's text, for one, leaves the report alone.
        lines = list(result_lines(exp_dir))
        # Decoding appends its results, and synthesis replaces them.
        added = lines[len(earlier) :] if lines[:-1][: len(earlier)] == earlier else lines
        write_text(printed, "".join(f"{line}\n" for line in added))
        stamp.write([printed, *(p for p in written if p.is_file() and p.parent.name != "log")])
