"""The error rates and the worst utterances in `report.html`."""

from pathlib import Path

from nunatak.decoding.results import read_recogs, result_notes, results_by_version
from nunatak.reporting.page import write_page

WORST_SHOWN = 15


def write_report(exp_dir: Path, title: str) -> Path:
    """Write the page. Results on an earlier version of a set get a table of their own."""
    versions = results_by_version(exp_dir)
    current = {(version[0]["set"], version[0]["metric"]): version for version in versions}
    earlier = [version for version in reversed(versions) if version not in current.values()]
    results = [result for version in current.values() for result in version]
    worst = []
    for result in {version[-1]["set"]: version[-1] for version in versions}.values():  # the newest
        if (exp_dir / result["recogs"]).is_file():
            wrong = [s for s in read_recogs(exp_dir / result["recogs"]) if s.errors]
            wrong.sort(key=lambda s: (-s.errors, len(s.reference)))
            worst.append({"result": result, "wrong": len(wrong), "shown": wrong[:WORST_SHOWN]})
    template = "decoding/report.html.jinja"
    return write_page(
        exp_dir, title, template, results=results, earlier=earlier, notes=result_notes, worst=worst
    )
