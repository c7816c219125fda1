"""Runs the shell commands that write audio, as in Kaldi's wav.scp, once each and into a file."""

import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nunatak.data.corpus import Utterance
from nunatak.files import atomic_write, digest, file_state
from nunatak.files.disk_list import DiskList


def _run(command: str, folder: Path) -> Path | str:
    """Return the file that holds the command's output, or else what went wrong."""
    inputs = [file_state(Path(word.strip("'\""))) for word in command.split()]
    path = folder / f"{digest(command, inputs)}.wav"
    if not path.is_file():
        try:
            with atomic_write(path) as file:
                shell = ["bash", "-o", "pipefail", "-c", command]
                result = subprocess.run(
                    shell, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE
                )
                if result.returncode:
                    # If a full disk made the command fail, this raises an error that says so.
                    file.write(bytes(1 << 16))
                result.check_returncode()
        except subprocess.CalledProcessError as error:
            said = " ".join(error.stderr.decode(errors="replace").split())[-200:]
            return f"its command ended with status {error.returncode}: {said}"
    return path


def run_commands(
    utterances: Sequence[Utterance], folder: Path, num_jobs: int
) -> Sequence[Utterance]:
    """Give each utterance that has a command the file that it wrote, or else its fault."""
    commands = list({u.command: None for u in utterances if u.command and not u.fault})
    with ThreadPoolExecutor(num_jobs) as pool:
        results = dict(zip(commands, pool.map(lambda c: _run(c, folder), commands), strict=True))

    def finished(utterance: Utterance) -> Utterance:
        result = results.get(utterance.command, utterance.audio)
        if isinstance(result, Path):
            return utterance._replace(audio=result)
        return utterance._replace(fault=result)

    return DiskList(map(finished, utterances))
