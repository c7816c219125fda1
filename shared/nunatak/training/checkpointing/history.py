"""A run's history: its settings, code and versions, and each change of them with its step.

Checkpoints hold it, so resuming from an earlier one also rolls the history back.
`exp/history.jsonl` is a copy, for people and for `nunatak compare`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from nunatak.config import as_text, flag
from nunatak.files import read_lines, read_records
from nunatak.files.ownership import is_own
from nunatak.runtime.checkpoints.provenance import changed, code_changes

HISTORY_NAME = "history.jsonl"
# `step` is the last one before the entry took effect, and `changes` maps a name to [old, new].
Entry = dict[str, Any]


def parts_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The components that a recipe may build itself, whatever the flags say."""
    names = {
        "encoder": "encoder class",
        "optimizer": "optimizer class",
        "the tokenizer": "hash of the tokenizer",
    }
    return {title: identity[name] for name, title in names.items() if name in identity}


def extended(state: Mapping[str, Any] | None, now: Entry) -> list[Entry]:
    """The history of the checkpoint `state`, with `now` added if it changes anything."""
    if state is None:
        return [now]
    history = state.get("history") or [{"step": 0, "settings": state["settings"]}]
    last = history[-1]
    # An option in the identity cannot change, though its default may have been spelled out.
    settings = {k: v for k, v in now["settings"].items() if k not in state["identity"]}
    changes = changed(last["settings"], settings) | code_changes(last, now)
    if "optimizer" not in state:
        changes["optimizer state"] = ["trained", "reset"]
    return [*history, now | {"changes": changes}] if changes or "code" not in last else history


def describe_changes(changes: Mapping[str, Sequence[Any]]) -> str:
    """A key is an option's name, or else a phrase of several words."""

    def text(value: Any) -> str:
        return as_text(tuple(value) if isinstance(value, list) else value)

    return ", ".join(
        f"{name if ' ' in name else flag(name)} {text(new)} (was {text(old)})"
        for name, (old, new) in changes.items()
    )


def config_header(history: Sequence[Entry]) -> str:
    """Comments for config.yaml, which alone would not repeat a run that was changed."""
    lines = [
        f"#   after step {entry['step']}: {' '.join(describe_changes(entry['changes']).split())}\n"
        for entry in history
        if entry.get("changes")
    ]
    opening = "# These are the newest settings. The run was changed on the way:\n"
    return "".join([opening, *lines]) if lines else ""


def read_history(exp_dir: Path) -> list[Entry]:
    return [entry for entry in read_records(exp_dir / HISTORY_NAME) if "settings" in entry]


def trained_config(exp_dir: Path) -> str:
    """The run's newest settings as YAML, or "". Its config.yaml may be a file of the user's."""
    path = exp_dir / "config.yaml"
    if not is_own(path) and (history := read_history(exp_dir)):
        settings = history[-1]["settings"].items()
        values = {k.replace("_", "-"): value for k, value in settings if k != "world_size"}
        return yaml.safe_dump(values, sort_keys=False)
    return "\n".join(line for _, line in read_lines(path)) if path.is_file() else ""


def has_diverged(exp_dir: Path) -> bool:
    """Whether the last training in the folder ended by diverging."""
    return any(entry.get("diverged") for entry in read_records(exp_dir / HISTORY_NAME))
