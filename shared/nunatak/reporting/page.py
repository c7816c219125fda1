"""Writes `report.html`, a self-contained page of curves, to which a task adds its sections."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from nunatak.files import read_records, write_text
from nunatak.reporting.media import MEDIA_LOG

VALIDATIONS_SHOWN = 4  # The pictures and sounds of each take about a megabyte.
_MEDIA_TYPES = {".png": "image/png", ".wav": "audio/wav"}
# Under each chart's title stand its curves, each as a key of metrics.jsonl and its legend.
_CHARTS = {
    "Loss": {"loss": "training", "valid_loss": "validation"},
    "Validation error rate (%)": {
        "valid_wer": "WER",
        "valid_cer": "CER",
        "valid_averaged_wer": "WER of the running average",
        "valid_averaged_cer": "CER of the running average",
    },
    "Learning rate": {"lr": ""},
    "Seconds of audio per second": {"audio_s_per_s": ""},
}


def _chart(title: str, metrics: Sequence[dict[str, Any]]) -> str | None:
    """Return a chart as SVG in base64, or None if the run has none of these figures."""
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


def embedded(path: Path) -> str:
    """Return a picture or a sound as a data URL, or "" if its file is gone."""
    if path.suffix not in _MEDIA_TYPES or not path.is_file():
        return ""
    return f"data:{_MEDIA_TYPES[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"


def _validations(exp_dir: Path) -> list[dict[str, Any]]:
    """Choose the validations to show: the newest, and others spaced evenly back to the first."""
    records = read_records(exp_dir / MEDIA_LOG)
    places = {n * (len(records) - 1) // (VALIDATIONS_SHOWN - 1) for n in range(VALIDATIONS_SHOWN)}
    shown = [record for place, record in enumerate(records) if place in places]
    for record in shown:
        for item in record["items"]:
            item["url"] = embedded(exp_dir / item["file"])
    return shown[::-1]


def write_page(
    exp_dir: Path, title: str, template: str = "reporting/report.html.jinja", **values: Any
) -> Path:
    """Write the page and return its path.

    `template` is a path inside the package. It may extend the default one, and it gets `values`.
    """
    metrics = read_records(exp_dir / "metrics.jsonl")
    config = exp_dir / "config.yaml"
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template(template).render(
        title=title,
        charts={name: image for name in _CHARTS if (image := _chart(name, metrics))},
        validations=_validations(exp_dir),
        config=config.read_text(encoding="utf-8") if config.is_file() else "",
        **values,
    )
    write_text(exp_dir / "report.html", page)
    return exp_dir / "report.html"
