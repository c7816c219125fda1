"""Compares runs: the settings that differ, training curves and results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nunatak.errors import UserError, describe
from nunatak.evaluation.paired import paired_test
from nunatak.evaluation.results import (
    Result,
    error_rate_text,
    read_recogs,
    result_notes,
    speakers_of,
    versions_by_key,
)
from nunatak.files import read_records
from nunatak.reporting.page import draw_chart, render_page
from nunatak.text.scoring import with_speakers
from nunatak.training.checkpointing.history import (
    Entry,
    describe_changes,
    parts_of,
    read_history,
    trained_config,
)

MAX_RUNS = 10  # the number of colours in a chart
Table = list[list[str]]  # The first row is the header.

# Each chart shows the first of its keys in metrics.jsonl that a run has.
_CHARTS = {
    "Training loss": ("loss",),
    "Validation loss": ("valid_loss",),
    "Validation error rate (%)": ("valid_wer", "valid_cer"),
    "Learning rate": ("lr",),
}
_ERROR_KEYS = ("valid_wer", "valid_cer", "valid_averaged_wer", "valid_averaged_cer")


class RunRecord(NamedTuple):
    """What a run left in its folder. A letter stands for it in tables and charts."""

    letter: str
    folder: Path
    settings: dict[str, Any]
    history: list[Entry]
    metrics: list[dict[str, Any]]
    results: dict[str, list[Result]]  # Results under one key are on the same version of a set.


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """A work folder stands for its exp/."""
    if not 2 <= len(folders) <= MAX_RUNS:
        raise UserError(f"give from 2 to {MAX_RUNS} folders of runs, such as exp and exp2.")
    runs = []
    for number, given in enumerate(folders):
        has_files = (
            folder
            for folder in (given, given / "exp")
            if any((folder / name).is_file() for name in ("metrics.jsonl", "results.jsonl"))
        )
        if not (folder := next(has_files, None)):
            raise UserError(
                f"{given} has no metrics.jsonl and no results.jsonl. Give the --exp-dir of a run "
                "that has trained or decoded."
            )
        history = read_history(folder)
        runs.append(
            RunRecord(
                letter=chr(ord("A") + number),
                folder=folder,
                settings=_settings(folder, history),
                history=history,
                metrics=read_records(folder / "metrics.jsonl"),
                results=versions_by_key(folder),
            )
        )
    return runs


def _settings(folder: Path, history: Sequence[Entry]) -> dict[str, Any]:
    """The run's data and starting model, its parts, its config and its code, as they were last.

    A name with a space is no flag.
    """
    inputs: dict[str, Any] = next(iter(read_records(folder / "inputs.json")), {})
    try:
        config = dict(yaml.safe_load(trained_config(folder)) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        path = folder / "config.yaml"
        raise UserError(f"{path}: damaged ({describe(error)}). Restore or remove it.") from None
    if not history:
        return inputs | _parts_in_checkpoint(folder) | config
    last = history[-1]
    config["world size"] = last["settings"]["world_size"]
    code = {"commit of the recipe": last["commit"], "commit of nunatak": last["nunatak_commit"]}
    code |= {f"code of {name}": value for name, value in last["code"].items()}
    code |= {f"version of {name}": value for name, value in last["versions"].items()}
    return inputs | last["parts"] | config | code


def _parts_in_checkpoint(folder: Path) -> dict[str, Any]:
    """For a run without a history, only a checkpoint names the encoder's class."""
    for path in sorted(folder.glob("*.pt")):
        from nunatak.runtime.checkpoints.file import load_checkpoint  # torch is slow to import.

        with suppress(UserError, KeyError):
            return parts_of(load_checkpoint(path)["identity"])
    return {}


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _runs_table(runs: Sequence[RunRecord]) -> Table:
    rows = [["Run", "Folder", "Steps", "Best validation loss", "Best validation error"]]
    for run in runs:
        best = [
            min((y for key in keys for _, y in _curve(run, [key])), default=None)
            for keys in (["valid_loss"], _ERROR_KEYS)
        ]
        steps = str(run.metrics[-1]["step"]) if run.metrics else "-"
        figures = ["-" if value is None else f"{value:.4g}" for value in best]
        rows.append([run.letter, str(run.folder), steps, *figures])
    return rows


def _settings_table(runs: Sequence[RunRecord], defaults: Mapping[str, Any]) -> Table:
    """Releases add flags, so a run that lacks one of the library's counts as having its default."""
    rows = [["Setting", *(run.letter for run in runs)]]
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [_shown(run.settings[name]) if name in run.settings else "-" for run in runs]
        default = defaults.get(str(name).replace("-", "_"), "-")
        is_flag = " " not in str(name) and name != "init-from"
        # An older run may not have recorded it, and an imported model has no settings at all.
        known = [r for r in runs if name in r.settings or r.history or (is_flag and r.settings)]
        if len({_shown(run.settings.get(name, default)) for run in known}) > 1:
            rows.append([str(name), *values])
    return rows


def _changes_table(runs: Sequence[RunRecord]) -> Table:
    return [["Run", "After step", "Change"]] + [
        [run.letter, str(entry["step"]), describe_changes({name: values})]
        for run in runs
        for entry in run.history
        for name, values in entry.get("changes", {}).items()
    ]


def _result_tables(runs: Sequence[RunRecord]) -> Iterator[tuple[str, Table]]:
    """One table per version of a test set, with each run's newest result for each method.

    A result from changed code does not hide one from the code that trained the model.

    A result is tested against the first one by the same method, or else against the very first.
    """
    for key in dict.fromkeys(key for run in runs for key in run.results):
        newest = {
            (run.letter, result["method"], *result.get("changed_since_training", ())): (run, result)
            for run in runs
            for result in run.results.get(key, ())
        }
        entries = list(newest.values())
        rows = [["Run", "Method", "Checkpoint", "Result", "Paired test"]]
        for place, (run, result) in enumerate(entries):
            earlier = [entry for entry in entries[:place] if entry[0] is not run]
            earlier.sort(key=lambda entry: entry[1]["method"] != result["method"])
            method = ", ".join(filter(None, [result["method"], result_notes(result)]))
            verdict = _verdict(earlier[0], (run, result)) if earlier else ""
            rows.append(
                [run.letter, method, result["checkpoint"], error_rate_text(result), verdict]
            )
        title = f"Results on {result['set']}"
        if absent := [run.letter for run in runs if key not in run.results]:
            title += f" ({', '.join(absent)} decoded no set with the same references and audio)"
        yield title, rows


def _verdict(first: tuple[RunRecord, Result], second: tuple[RunRecord, Result]) -> str:
    paths = [run.folder / result["recogs"] for run, result in (first, second)]
    try:
        test = paired_test(*(with_speakers(read_recogs(p), speakers_of(p)) for p in paths))
    except UserError as error:
        return f"untested: {error}"
    except (ValueError, SyntaxError, KeyError):
        return f"untested, since {paths[0]} or {paths[1]} is damaged"
    method = "" if first[1]["method"] == second[1]["method"] else f" by {first[1]['method']}"
    return f"against {first[0].letter}{method}: {test}"


def tables(runs: Sequence[RunRecord], defaults: Mapping[str, Any]) -> list[tuple[str, Table]]:
    """Each table with its title. `defaults` are those of the library's training options."""
    settings, changes = _settings_table(runs, defaults), _changes_table(runs)
    found = [("Runs", _runs_table(runs))]
    found.append(("Settings that differ", settings) if settings[1:] else ("No setting differs", []))
    if changes[1:]:
        found.append(("Changes on resuming", changes))
    return found + (list(_result_tables(runs)) or [("No run has results. Run decode.py.", [])])


def _curve(run: RunRecord, keys: Sequence[str]) -> list[tuple[int, float]]:
    curves = ([(m["step"], m[key]) for m in run.metrics if m.get(key) is not None] for key in keys)
    return next(filter(None, curves), [])


def page(runs: Sequence[RunRecord], titled_tables: Sequence[tuple[str, Table]]) -> str:
    charts = {
        title: draw_chart(title, {run.letter: _curve(run, keys) for run in runs})
        for title, keys in _CHARTS.items()
    }
    return render_page(
        "evaluation/compare.html.jinja", "Runs compared", charts, tables=titled_tables
    )
