"""Up to format 2, data/ held the remembered flags in prepare.conf, train.json and train.yaml."""

from pathlib import Path
from typing import Any

from nunatak.files import read_records
from nunatak.files.ownership import remove_own


def from_format_2(data: Path) -> dict[str, dict[str, Any]]:
    stored: dict[str, dict[str, Any]] = {}
    if (path := data / "prepare.conf").is_file():
        lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
        stored["prepare"] = dict(line.split("=", 1) for line in lines if "=" in line)
    for record in read_records(data / "train.json"):
        stored["train"] = record
        for run in record["runs"].values():
            if run.pop("kept", None):  # Like train.yaml, it was a copy of exp/config.yaml.
                run["seen"] = ""
    return stored


def remove_format_2(data: Path) -> None:
    for name in ("train.yaml", "train.json", "prepare.conf"):
        remove_own(data / name)
