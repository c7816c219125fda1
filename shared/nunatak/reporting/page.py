"""Writes `report.html`, a self-contained page of curves, to which a task adds its sections."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from nunatak.files import read_records, write_text
from nunatak.reporting.media import MEDIA_LOG
from nunatak.runtime.checkpoints.baseline import read_outcome

VALIDATIONS_SHOWN = 4  # The images and audio of each take about a megabyte.
_MEDIA_TYPES = {".png": "image/png", ".wav": "audio/wav"}
# For each chart's title: the keys of metrics.jsonl that it plots, and their legends.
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


def _task_charts(metrics: Sequence[dict[str, Any]]) -> dict[str, dict[str, str]]:
    """A chart for any other validation metric or throughput. Counts are integers, and get none."""
    keys = {key for record in metrics for key, value in record.items() if isinstance(value, float)}
    charts = {}
    for key in sorted(keys.difference(*_CHARTS.values())):
        if match := re.fullmatch(r"valid_(?!averaged_)(\w+)(?<!_loss)", key):
            charts[f"Validation {match[1]}"] = {key: ""}
        elif key.endswith("_per_s"):
            charts[f"{key.removesuffix('_per_s').capitalize()} per second"] = {key: ""}
    return charts


def _chart(title: str, legends: dict[str, str], metrics: Sequence[dict[str, Any]]) -> str | None:
    """A key such as `valid_wer/NAME` is for the dev set of a corpus that is mixed in."""
    legends = dict(legends)
    for key in sorted({key for record in metrics for key in record if "/" in key}):
        metric, _, corpus = key.partition("/")
        if metric in legends:
            legends[key] = f"{legends[metric]} on {corpus}"
    curves = {
        legend: [(m["step"], m[key]) for m in metrics if m.get(key) is not None]
        for key, legend in legends.items()
    }
    return draw_chart(title, curves)


def draw_chart(title: str, curves: Mapping[str, Sequence[tuple[int, float]]]) -> str | None:
    """Return a chart as SVG in base64, or None if no curve has a point. Each key is a legend."""
    figure = Figure(figsize=(5.2, 2.7), layout="constrained")
    axes = figure.subplots()
    for number, (legend, points) in enumerate(curves.items()):
        if points:
            style: dict[str, Any] = {
                "marker": "o" if len(points) <= 40 else "",
                "color": f"C{number}",
            }
            label = legend.replace("$", r"\$")  # matplotlib would take it for mathematics.
            axes.plot(*zip(*points, strict=True), label=label, markersize=3, **style)
    if not axes.lines:
        return None
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel("step")
    low, high = axes.dataLim.intervaly
    if title.lower().endswith("loss") and 0 < 20 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if all(curves):
        axes.legend(frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()


def embedded(path: Path) -> str:
    """Return an image or an audio file as a data URL, or "" if its file is gone."""
    if path.suffix not in _MEDIA_TYPES or not path.is_file():
        return ""
    return f"data:{_MEDIA_TYPES[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"


def _validations(exp_dir: Path) -> list[dict[str, Any]]:
    """Select the validations to show: the newest, and others spaced evenly back to the first."""
    records = read_records(exp_dir / MEDIA_LOG)
    places = {n * (len(records) - 1) // (VALIDATIONS_SHOWN - 1) for n in range(VALIDATIONS_SHOWN)}
    shown = [record for place, record in enumerate(records) if place in places]
    for record in shown:
        for item in record["items"]:
            item["url"] = embedded(exp_dir / item["file"])
    return shown[::-1]


def render_page(template: str, title: str, charts: Mapping[str, str | None], **values: Any) -> str:
    """`template` is a path inside the package. It may extend the default one, and gets `values`."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    drawn = {name: image for name, image in charts.items() if image}
    return templates.get_template(template).render(title=title, charts=drawn, **values)


def write_page(
    exp_dir: Path, title: str, template: str = "reporting/report.html.jinja", **values: Any
) -> Path:
    """Write a run's page, with its curves, samples and settings, and return its path."""
    metrics = read_records(exp_dir / "metrics.jsonl")
    config = exp_dir / "config.yaml"
    charts = _CHARTS | _task_charts(metrics)
    page = render_page(
        template,
        title,
        charts={name: _chart(name, legends, metrics) for name, legends in charts.items()},
        outcome=read_outcome(exp_dir),
        validations=_validations(exp_dir),
        config=config.read_text(encoding="utf-8") if config.is_file() else "",
        **values,
    )
    write_text(exp_dir / "report.html", page)
    return exp_dir / "report.html"
