"""Recording a decode in `exp/`: recogs, errs, summaries and `results.jsonl`."""

import ast
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nunatak.data.cuts import read_manifest
from nunatak.errors import UserError
from nunatak.files import digest, json_line, locked, read_lines, read_records, write_text
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.runtime.checkpoints.provenance import code_changes
from nunatak.runtime.migrations.results import manifest_with_speakers, set_fingerprint
from nunatak.text.scoring import (
    Metric,
    Scored,
    align,
    interval_text,
    references_hash,
    summary,
    write_errors,
    write_recogs,
)

Result = dict[str, Any]  # a line of results.jsonl
_FIX = "Move it away, or give another --exp-dir."


def result_label(
    exp_dir: Path,
    method: str,
    checkpoint: Path,
    named: Mapping[str, float],
    others: Mapping[str, Any],
) -> str:
    """The part of a decode's file names that distinguishes it from other decodes.

    `named` is spelled out. Settings that do not fit in a name, `others`, are represented by a hash.
    """
    place = checkpoint.resolve()
    if place != exp_dir.resolve() / f"{checkpoint.stem}.pt":
        others = {**others, "checkpoint": place}
    words = [method, checkpoint.stem[:80]]
    words += [name if value is True else f"{name}_{value}" for name, value in named.items()]
    return "-".join([*words, digest(others)[:8]] if others else words)


def label_for_code(exp_dir: Path, label: str, code: Mapping[str, Any]) -> str:
    """`label`, with a hash of the provenance `code` if other code has results under it."""
    for result in read_records(exp_dir / "results.jsonl"):
        has_label = result["recogs"] == f"recogs-{result['set']}-{label}.txt"
        if has_label and ("code" not in result or code_changes(result, code)):
            return f"{label}-code_{digest(code['code'], code['versions'])[:8]}"
    return label


def refuse_foreign_results(
    exp_dir: Path, sets: Sequence[str], metric: Metric, label: str = ""
) -> None:
    """Stop if a user's file is in the way. Without `label`, check what every decode writes."""
    names = ["results.jsonl", "report.html", *(f"{metric}-summary-{name}.txt" for name in sets)]
    if label:
        names += [f"{kind}-{name}-{label}.txt" for name in sets for kind in ("recogs", "errs")]
        names += [f"nbest-{name}-{label}.jsonl" for name in sets]
    refuse_foreign((exp_dir / name for name in names), _FIX)


def record_result(
    exp_dir: Path,
    test_set: str,
    method: str,
    label: str,
    checkpoint: Path,
    metric: Metric,
    scored: Sequence[Scored],
    details: dict[str, Any],
    nbest: Iterable[dict[str, Any]] | None = None,
) -> Result:
    """Write a decode's files, and rank it among the results on the same version of its set.

    `details` goes into the result as it is. Its optional `set_fingerprint` identifies the audio.
    """
    result = {
        "set": test_set,
        "method": method,
        "checkpoint": os.path.relpath(checkpoint.resolve(), exp_dir.resolve()),
        **summary(scored, metric),
        **details,
        "recogs": f"recogs-{test_set}-{label}.txt",
    }
    with (
        locked(exp_dir / ".results.lock", wait_seconds=math.inf, busy=""),  # parallel decodes
        replacing(exp_dir, fix=_FIX) as draft,
    ):
        write_recogs(draft / result["recogs"], scored)
        write_errors(draft / f"errs-{test_set}-{label}.txt", scored)
        if nbest is not None:
            result["nbest"] = f"nbest-{test_set}-{label}.jsonl"
            write_text(draft / result["nbest"], "".join(map(json_line, nbest)))
        # With this copy, a run can be compared on a machine that lacks its data/.
        if speakers := {each.id: each.speaker for each in scored if each.speaker}:
            result["utt2spk"] = f"utt2spk-{test_set}-{digest(speakers)[:8]}.json"
            write_text(draft / result["utt2spk"], json_line(speakers))
        results = [*read_records(exp_dir / "results.jsonl"), result]
        write_text(draft / "results.jsonl", "".join(map(json_line, results)))
        *_, comparable = _grouped(exp_dir, results).values()
        rows = []
        for other in sorted(comparable, key=lambda other: other["error_rate"]):
            settings = other["recogs"].removeprefix(f"recogs-{test_set}-").removesuffix(".txt")
            rows.append(f"{settings}\t{round(other['error_rate'], 2)}\n")
        table = f"settings\t{metric.upper()}\n{''.join(rows)}"
        write_text(draft / f"{metric}-summary-{test_set}.txt", table)
    return result


def versions_by_key(exp_dir: Path) -> dict[str, list[Result]]:
    """The results in groups that can be compared: one set, metric, references and audio.

    A group's key is the same in every run. A result is left out once a later decode has replaced
    its files. A group's results are oldest first, and groups are ordered by their newest.
    """
    return _grouped(exp_dir, read_records(exp_dir / "results.jsonl"))


def _grouped(exp_dir: Path, results: Sequence[Result]) -> dict[str, list[Result]]:
    newest = {result["recogs"]: result for result in results}
    versions: dict[str, list[Result]] = {}
    for result in results:
        if newest[result["recogs"]] is result:
            references = result.get("references") or _references_from_recogs(exp_dir, result)
            audio = set_fingerprint(result, references, results)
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


def manifest_speakers(manifest: Path) -> dict[str, str]:
    """The speaker of each cut that has one."""
    speakers = {}
    for cut in read_manifest(manifest):
        if speaker := (cut.get("supervisions") or [{}])[0].get("speaker"):
            speakers[cut["id"]] = str(speaker)
    return speakers


def speakers_of(recogs: Path) -> dict[str, str]:
    """The speaker of each utterance in a recogs file, as far as the results beside it know them."""
    results = read_records(recogs.with_name("results.jsonl"))
    result = next((each for each in results[::-1] if each.get("recogs") == recogs.name), {})
    if "utt2spk" in result:
        path = recogs.parent / result["utt2spk"]
        for speakers in read_records(path):
            return speakers
        raise UserError(f"{path} is missing, so the speakers are unknown. Decode again.")
    manifest = manifest_with_speakers(result, recogs.parent)
    return manifest_speakers(manifest) if manifest else {}


def result_notes(result: Result) -> str:
    """Describe the scales, their tuning sets, the chunks, fallbacks and changed code."""
    # The scales are the keys that `result_label` spelled out, whichever method declared them.
    scales = [k for k, v in result.items() if type(v) is float and f"-{k}_{v}" in result["recogs"]]
    notes = [f"{name.replace('_', '-')} {result[name]:g}" for name in scales]
    if "tuned_on" in result:
        notes.append(f"tuned on {' and '.join(result['tuned_on'])}")
    if "latency_ms" in result:
        notes.append(
            f"chunk-size {result['chunk_size']}, left-context-frames "
            f"{result['left_context_frames']}, latency {result['latency_ms']} ms"
        )
    if "text_rule" in result:
        notes.append(f"scored with {result['text_rule']}")
    if result.get("fallbacks"):
        notes.append(f"{len(result['fallbacks'])} fell back to greedy")
    if result.get("changed_since_training"):
        notes.append(f"changed since training: {', '.join(result['changed_since_training'])}")
    return ", ".join(notes)


def error_rate_text(result: Result) -> str:
    ci95 = result.get("ci95")
    interval = f", {interval_text(ci95, result.get('speakers'))}" if ci95 else ""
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
