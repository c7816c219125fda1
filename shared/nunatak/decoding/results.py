"""Recording a decode in `exp/`: recogs, errs, summaries and `results.jsonl`."""

import ast
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nunatak.data.text import Metric
from nunatak.decoding.scoring import Scored, align, error_rate, write_errors, write_recogs
from nunatak.files import json_line, locked, read_lines, read_records, write_text


def record_result(
    exp_dir: Path,
    test_set: str,
    method: str,
    label: str,
    checkpoint: Path,
    metric: Metric,
    scored: Sequence[Scored],
    details: dict[str, Any],
) -> dict[str, Any]:
    """`label` tells this decode's files from those of other methods, scales and checkpoints."""
    recogs = exp_dir / f"recogs-{test_set}-{label}.txt"
    write_recogs(recogs, scored)
    write_errors(exp_dir / f"errs-{test_set}-{label}.txt", scored)
    result = {
        "set": test_set,
        "method": method,
        "checkpoint": os.path.relpath(checkpoint.resolve(), exp_dir.resolve()),
        "metric": metric,
        "error_rate": round(error_rate(scored), 4),
        "errors": sum(utterance.errors for utterance in scored),
        "ref_length": sum(len(utterance.reference) for utterance in scored),
        "utterances": len(scored),
        **details,
        "recogs": recogs.name,
    }
    with locked(exp_dir / ".results.lock", wait_seconds=math.inf, busy=""):  # parallel decodes
        results = [*read_records(exp_dir / "results.jsonl"), result]
        write_text(exp_dir / "results.jsonl", "".join(map(json_line, results)))
        rates = {
            r["recogs"].removeprefix(f"recogs-{test_set}-").removesuffix(".txt"): r["error_rate"]
            for r in results
            if (r["set"], r["metric"]) == (test_set, metric)
        }
        rows = (
            f"{name}\t{round(rates[name], 2)}\n" for name in sorted(rates, key=rates.__getitem__)
        )
        summary = f"settings\t{metric.upper()}\n{''.join(rows)}"
        write_text(exp_dir / f"{metric}-summary-{test_set}.txt", summary)
    return result


def latest_results(exp_dir: Path) -> list[dict[str, Any]]:
    """The results whose files have not been replaced by a later decode, oldest first."""
    newest_first = {}
    for result in reversed(read_records(exp_dir / "results.jsonl")):
        newest_first.setdefault(result["recogs"], result)
    return list(newest_first.values())[::-1]


def read_recogs(path: Path) -> list[Scored]:
    lines = [line for _, line in read_lines(path, normalize=False)]
    scored = []
    for reference_line, hypothesis_line in zip(lines[::2], lines[1::2], strict=True):
        name, _, reference = reference_line.partition(":\tref=")
        hypothesis = hypothesis_line.partition(":\thyp=")[2]
        scored.append(align(name, ast.literal_eval(reference), ast.literal_eval(hypothesis)))
    return scored


def result_line(result: dict[str, Any]) -> str:
    return (
        f"{result['set']}: {result['metric'].upper()} {result['error_rate']:.2f}% "
        f"({result['errors']} / {result['ref_length']}) by {result['method']} from "
        f"{result['checkpoint']}, {result['rtfx']:.0f} times real time"
    )
