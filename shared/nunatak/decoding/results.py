"""Recording a decode in `exp/`: recogs, errs, summaries and `results.jsonl`."""

import ast
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nunatak.errors import UserError
from nunatak.files import digest, json_line, locked, read_lines, read_records, write_text
from nunatak.text.scoring import (
    Metric,
    Scored,
    align,
    references_hash,
    summary,
    write_errors,
    write_recogs,
)

Result = dict[str, Any]  # a line of results.jsonl


def result_label(
    exp_dir: Path,
    method: str,
    checkpoint: Path,
    named: Mapping[str, float],
    others: Mapping[str, Any],
) -> str:
    """The part of a decode's file names that tells it from other decodes.

    `named` is spelled out. Settings that do not fit in a name, `others`, are represented by a hash.
    """
    place = checkpoint.resolve()
    if place != exp_dir.resolve() / f"{checkpoint.stem}.pt":
        others = {**others, "checkpoint": place}
    words = [method, checkpoint.stem[:80]]
    words += [name if value is True else f"{name}_{value}" for name, value in named.items()]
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
) -> Result:
    """Write a decode's files, and rank it among the results on the same version of its set.

    `details` goes into the result as it is. Its optional `set_fingerprint` identifies the audio.
    """
    recogs = exp_dir / f"recogs-{test_set}-{label}.txt"
    write_recogs(recogs, scored)
    write_errors(exp_dir / f"errs-{test_set}-{label}.txt", scored)
    result = {
        "set": test_set,
        "method": method,
        "checkpoint": os.path.relpath(checkpoint.resolve(), exp_dir.resolve()),
        **summary(scored, metric),
        **details,
        "recogs": recogs.name,
    }
    with locked(exp_dir / ".results.lock", wait_seconds=math.inf, busy=""):  # parallel decodes
        results = [*read_records(exp_dir / "results.jsonl"), result]
        write_text(exp_dir / "results.jsonl", "".join(map(json_line, results)))
        comparable = next(
            version
            for version in results_by_version(exp_dir)
            if version[-1]["recogs"] == recogs.name
        )
        rows = []
        for other in sorted(comparable, key=lambda other: other["error_rate"]):
            settings = other["recogs"].removeprefix(f"recogs-{test_set}-").removesuffix(".txt")
            rows.append(f"{settings}\t{round(other['error_rate'], 2)}\n")
        table = f"settings\t{metric.upper()}\n{''.join(rows)}"
        write_text(exp_dir / f"{metric}-summary-{test_set}.txt", table)
    return result


def results_by_version(exp_dir: Path) -> list[list[Result]]:
    """The results in groups that can be compared: one set, metric, references and audio.

    A result is left out once a later decode has replaced its files. The results of a group are
    oldest first, and the groups are in the order of their newest results.
    """
    return list(versions_by_key(exp_dir).values())


def versions_by_key(exp_dir: Path) -> dict[str, list[Result]]:
    """The groups of `results_by_version`, each under a key that is the same in every run."""
    results = read_records(exp_dir / "results.jsonl")
    newest = {result["recogs"]: result for result in results}
    # A result with no fingerprint counts as having the first one recorded for its references.
    first_audio: dict[tuple[str, str | None], Any] = {}
    for result in results:
        if "set_fingerprint" in result:
            first_audio.setdefault(
                (result["set"], result.get("references")), result["set_fingerprint"]
            )
    versions: dict[str, list[Result]] = {}
    for result in results:
        if newest[result["recogs"]] is result:
            references = result.get("references") or _references_from_recogs(exp_dir, result)
            audio = result.get("set_fingerprint", first_audio.get((result["set"], references)))
            key = digest(result["set"], result["metric"], references, audio)
            versions[key] = [*versions.pop(key, []), result]  # moves the group to the end
    return versions


def _references_from_recogs(exp_dir: Path, result: Result) -> str:
    """The hash for a result that has none. Without its recogs, it is compared with nothing."""
    try:
        return references_hash(read_recogs(exp_dir / result["recogs"]))
    except (UserError, ValueError, SyntaxError):
        return digest(result["recogs"])


def read_recogs(path: Path) -> list[Scored]:
    lines = [line for _, line in read_lines(path, normalize=False)]
    scored = []
    for reference_line, hypothesis_line in zip(lines[::2], lines[1::2], strict=True):
        name, _, reference = reference_line.partition(":\tref=")
        hypothesis = hypothesis_line.partition(":\thyp=")[2]
        scored.append(align(name, ast.literal_eval(reference), ast.literal_eval(hypothesis)))
    return scored


def result_notes(result: Result) -> str:
    """Describe the scales, the sets that they were tuned on, the chunks, and any fallbacks."""
    names = ("lm_scale", "length_bonus", "attention_scale", "blank_penalty")
    notes = [f"{name.replace('_', '-')} {result[name]:g}" for name in names if name in result]
    if "tuned_on" in result:
        notes.append(f"tuned on {' and '.join(result['tuned_on'])}")
    if "latency_ms" in result:
        notes.append(
            f"chunk-size {result['chunk_size']}, left-context-frames "
            f"{result['left_context_frames']}, latency {result['latency_ms']} ms"
        )
    if result.get("fallbacks"):
        notes.append(f"{len(result['fallbacks'])} fell back to greedy")
    return ", ".join(notes)


def error_rate_text(result: Result) -> str:
    interval = ", 95% interval {:.2f} to {:.2f}".format(*result["ci95"]) if "ci95" in result else ""
    return (
        f"{result['metric'].upper()} {result['error_rate']:.2f}% "
        f"({result['errors']} / {result['ref_length']}){interval}"
    )


def result_line(result: Result) -> str:
    notes = f" ({text})" if (text := result_notes(result)) else ""
    return (
        f"{result['set']}: {error_rate_text(result)}, by {result['method']}{notes} from "
        f"{result['checkpoint']}, {result['rtfx']:.0f} times real time"
    )
