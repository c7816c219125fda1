"""Recording a decode in `exp/`: recogs, errs, summaries and `results.jsonl`."""

import ast
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nunatak.files import digest, json_line, locked, read_lines, read_records, write_text
from nunatak.text.scoring import (
    Metric,
    Scored,
    align,
    confidence_interval,
    error_rate,
    write_errors,
    write_recogs,
)


def result_label(
    exp_dir: Path,
    method: str,
    checkpoint: Path,
    scales: Mapping[str, float],
    others: Mapping[str, Any],
) -> str:
    """Names a decode's files. What does not fit in a name, such as `others`, goes into a hash."""
    place = checkpoint.resolve()
    if place != exp_dir.resolve() / f"{checkpoint.stem}.pt":
        others = {**others, "checkpoint": place}
    words = [method, checkpoint.stem[:80], *(f"{name}_{value}" for name, value in scales.items())]
    return "-".join([*words, digest(others)[:8]] if others else words)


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
    recogs = exp_dir / f"recogs-{test_set}-{label}.txt"
    write_recogs(recogs, scored)
    write_errors(exp_dir / f"errs-{test_set}-{label}.txt", scored)
    result = {
        "set": test_set,
        "method": method,
        "checkpoint": os.path.relpath(checkpoint.resolve(), exp_dir.resolve()),
        "metric": metric,
        "error_rate": round(error_rate(scored), 4),
        "ci95": [round(bound, 4) for bound in confidence_interval(scored)],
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
    newest_first: dict[str, dict[str, Any]] = {}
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


def result_notes(result: dict[str, Any]) -> str:
    """The scales, where they were tuned, and the fallbacks."""
    names = ("lm_scale", "length_bonus", "attention_scale")
    notes = [f"{name.replace('_', '-')} {result[name]:g}" for name in names if name in result]
    if "tuned_on" in result:
        notes.append(f"tuned on {' and '.join(result['tuned_on'])}")
    if result.get("fallbacks"):
        notes.append(f"{len(result['fallbacks'])} fell back to greedy")
    return ", ".join(notes)


def result_line(result: dict[str, Any]) -> str:
    interval = ", 95% interval {:.2f} to {:.2f}".format(*result["ci95"]) if "ci95" in result else ""
    notes = result_notes(result)
    return (
        f"{result['set']}: {result['metric'].upper()} {result['error_rate']:.2f}% "
        f"({result['errors']} / {result['ref_length']}){interval}, by {result['method']}"
        f"{notes and f' ({notes})'} from {result['checkpoint']}, "
        f"{result['rtfx']:.0f} times real time"
    )
