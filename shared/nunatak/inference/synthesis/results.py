"""`exp/synthesis/results.jsonl`, which has a line for each set's newest synthesis."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nunatak.files import json_line, read_records, write_text

FOLDER = "synthesis"  # in exp/


def read_results(exp_dir: Path) -> list[dict[str, Any]]:
    return read_records(exp_dir / FOLDER / "results.jsonl")


def record_result(exp_dir: Path, result: dict[str, Any]) -> None:
    others = [other for other in read_results(exp_dir) if other["set"] != result["set"]]
    write_text(exp_dir / FOLDER / "results.jsonl", "".join(map(json_line, [*others, result])))


def result_line(result: Mapping[str, Any]) -> str:
    stopped, total, left_out = result["stopped"], result["sentences"], result["left_out"]
    omission = f", and {left_out} were left out" if left_out else ""
    return (
        f"{result['set']}: the gate stopped {stopped} of {total} sentences ({stopped / total:.1%})"
        f"{omission}; {result['length_ratio']:.2f} times the true length; {result['checkpoint']}"
    )
