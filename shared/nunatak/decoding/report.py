"""`report.html`: one self-contained page of results, curves and the worst utterances."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from nunatak.decoding.results import latest_results, read_recogs, result_notes
from nunatak.files import read_records, write_text

WORST_SHOWN = 15
_CHARTS = {  # title: {key in metrics.jsonl: legend}
    "Loss": {"loss": "training", "valid_loss": "validation"},
    "Validation error rate (%)": {"valid_wer": "WER", "valid_cer": "CER"},
    "Learning rate": {"lr": ""},
    "Seconds of audio per second": {"audio_s_per_s": ""},
}


def _chart(title: str, metrics: Sequence[dict[str, Any]]) -> str | None:
    """A base64 SVG, or None if the run has none of these figures."""
    figure = Figure(figsize=(5.2, 2.7), layout="constrained")
    axes = figure.subplots()
    for key, legend in _CHARTS[title].items():
        points = [(m["step"], m[key]) for m in metrics if m.get(key) is not None]
        if points:
            marker = "o" if len(points) <= 40 else ""
            axes.plot(*zip(*points, strict=True), label=legend, marker=marker, markersize=3)
    if not axes.lines:
        return None
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel("step")
    low, high = axes.dataLim.intervaly
    if title == "Loss" and 0 < 20 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if all(_CHARTS[title].values()):
        axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def write_report(exp_dir: Path, title: str) -> Path:
    results = latest_results(exp_dir)
    worst = []
    for result in {result["set"]: result for result in results}.values():  # each set's newest
        if (exp_dir / result["recogs"]).is_file():
            wrong = [s for s in read_recogs(exp_dir / result["recogs"]) if s.errors]
            wrong.sort(key=lambda s: (-s.errors, len(s.reference)))
            worst.append({"result": result, "wrong": len(wrong), "shown": wrong[:WORST_SHOWN]})
    metrics = read_records(exp_dir / "metrics.jsonl")
    charts = {name: image for name in _CHARTS if (image := _chart(name, metrics))}
    config = exp_dir / "config.yaml"
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        title=title,
        results=results,
        notes=result_notes,
        charts=charts,
        worst=worst,
        config=config.read_text(encoding="utf-8") if config.is_file() else "",
    )
    write_text(exp_dir / "report.html", page)
    return exp_dir / "report.html"
