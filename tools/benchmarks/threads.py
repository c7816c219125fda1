#!/usr/bin/env python3
"""Benchmark CPU training on an idle machine, and with half of the cores taken by other processes.

Each run is a train.py of its own, with the default threads or with one. Other flags are train.py's.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Parser, Settings, option
from nunatak.errors import UserError, report_errors
from nunatak.files import read_records
from nunatak.runtime.ranks.process import usable_cores

LOG_INTERVAL = 10


@dataclass(frozen=True)
class Options:
    """Benchmark."""

    steps: int = option(60, "Number of training steps.", at_least=3 * LOG_INTERVAL)
    rounds: int = option(3, "Number of interleaved runs, whose median is reported.", at_least=1)
    spin_counts: tuple[int, ...] = option((), "Also try these values of GOMP_SPINCOUNT.")


def speed(flags: Sequence[str], variables: Mapping[str, str], busy_cores: int) -> float:
    """Throughput in seconds of audio per second, after warm-up."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy_cores)]
    try:
        with tempfile.TemporaryDirectory() as exp:
            command = [sys.executable, "-m", "nunatak", "train", "--exp-dir", exp, *flags]
            run = subprocess.run(command, env=inherited | dict(variables), capture_output=True)
            if run.returncode:
                raise UserError(run.stderr.decode().splitlines()[-1].removeprefix("error: "))
            records = read_records(Path(exp, "metrics.jsonl"))
    finally:
        for hog in hogs:
            hog.kill()
    return statistics.harmonic_mean(r["audio_s_per_s"] for r in records if r["step"] > LOG_INTERVAL)


def main(argv: Sequence[str]) -> None:
    given, flags = Parser([Options], __doc__).read_known(argv)
    options = Settings([Options], given)[Options]
    flags += ["--device", "cpu", "--max-steps", str(options.steps)]
    flags += ["--log-interval", str(LOG_INTERVAL)]
    contenders = {"one thread": {"OMP_NUM_THREADS": "1"}, "default": {}}
    contenders |= {f"spin {n}": {"GOMP_SPINCOUNT": str(n)} for n in options.spin_counts}
    for busy in (0, usable_cores() // 2):
        print(f"{busy} of {usable_cores()} cores taken; seconds of audio a second")
        rounds = [
            [speed(flags, variables, busy) for variables in contenders.values()]
            for _ in range(options.rounds)
        ]
        for name, speeds in zip(contenders, zip(*rounds, strict=True), strict=True):
            ratio = statistics.median(speeds) / statistics.median(each[0] for each in rounds)
            each = ", ".join(f"{value:.0f}" for value in speeds)
            print(f"  {name:<14}{ratio:5.2f} of one thread's ({each})", flush=True)


if __name__ == "__main__":
    with report_errors():
        main(sys.argv[1:])
