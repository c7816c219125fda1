"""The error rates and the worst utterances in `report.html`."""

from pathlib import Path

from nunatak.decoding.results import latest_results, read_recogs, result_notes
from nunatak.reporting.page import write_page

WORST_SHOWN = 15


def write_report(exp_dir: Path, title: str) -> Path:
    results = latest_results(exp_dir)
    worst = []
    for result in {result["set"]: result for result in results}.values():  # each set's newest
        if (exp_dir / result["recogs"]).is_file():
            wrong = [s for s in read_recogs(exp_dir / result["recogs"]) if s.errors]
            wrong.sort(key=lambda s: (-s.errors, len(s.reference)))
            worst.append({"result": result, "wrong": len(wrong), "shown": wrong[:WORST_SHOWN]})
    template = "decoding/report.html.jinja"
    return write_page(exp_dir, title, template, results=results, notes=result_notes, worst=worst)
