"""The error rates, the analysis of the errors and any audit in `report.html`."""

import functools
import os
from pathlib import Path

from nunatak.evaluation.error_analysis import CutFacts, analyse_errors
from nunatak.evaluation.results import read_recogs, result_notes, versions_by_key
from nunatak.files import read_records
from nunatak.reporting.page import write_page
from nunatak.text.scoring import align, scoring_units

AUDIT_NAME = ".audit.jsonl"  # `nunatak audit` leaves its worst utterances in this file of exp/.


def write_report(exp_dir: Path, title: str) -> Path:
    """Write the page. Results on an earlier version of a set get a table of their own."""

    @functools.cache
    def cuts_of(manifest: str | None) -> CutFacts:
        return CutFacts(Path(os.path.normpath(exp_dir.resolve() / manifest)) if manifest else None)

    versions = list(versions_by_key(exp_dir).values())
    current = {(version[0]["set"], version[0]["metric"]): version for version in versions}
    earlier = [version for version in reversed(versions) if version not in current.values()]
    sets = []
    for result in {version[-1]["set"]: version[-1] for version in versions}.values():  # the newest
        if (exp_dir / result["recogs"]).is_file():
            scored = read_recogs(exp_dir / result["recogs"])
            sets.append(
                {"result": result} | analyse_errors(scored, cuts_of(result.get("manifest")))
            )
    audit = read_records(exp_dir / AUDIT_NAME)
    for row in audit:
        label, hypothesis = (scoring_units(row[key], row["metric"]) for key in ("label", "heard"))
        row["scored"] = align(row["id"], label, hypothesis)
        row["sound"] = cuts_of(row["manifest"]).sound(row["id"])
    return write_page(
        exp_dir,
        title,
        "evaluation/report.html.jinja",
        results=[result for version in current.values() for result in version],
        earlier=earlier,
        notes=result_notes,
        sets=sets,
        audit=audit,
    )
