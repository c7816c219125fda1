"""The layout of a work folder, and the flags that it remembers."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nunatak.config import Group, as_text, flag, options_of
from nunatak.errors import UserError, describe
from nunatak.files import Stamp, read_records, write_text
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.files.signatures import MEMORY_NAME
from nunatak.runtime.migrations import remembered_flags

MUSAN_MANIFEST = "musan_cuts.jsonl.gz"
MIX_RECORD = "mix.jsonl"  # This file of exp/ lists the corpora that the run has mixed in.
FOREIGN_DATA_FIX = (
    "Give another --work-dir, or move the files away. train.py reads icefall's data/ as it is, "
    "with --manifest-dir and --lang-dir."
)


def read_options(group: type[Group], texts: Mapping[str, str]) -> Group:
    """Build an option group from prepare.sh's values, in which "" stands for the default."""
    given = {name: entry for name, entry in options_of([group]).items() if texts.get(name)}
    return group(**{name: entry.convert(texts[name], flag(name)) for name, entry in given.items()})


@dataclass(frozen=True)
class WorkDir:
    """The folder that holds one corpus's prepared `data/`, and usually a run's `exp/`."""

    root: Path

    @property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def manifests(self) -> Path:
        return self.data / "manifests"

    @property
    def fbank(self) -> Path:
        return self.data / "fbank"

    @property
    def memory(self) -> Path:
        """The remembered flags: those of prepare.sh under `prepare`, and run.sh's under `train`."""
        return self.data / MEMORY_NAME

    def stored(self) -> dict[str, dict[str, Any]]:
        if not self.memory.is_file():
            return remembered_flags.from_format_2(self.data)
        try:
            return {name: {**part} for name, part in json.loads(self.memory.read_bytes()).items()}
        except (ValueError, AttributeError, TypeError) as error:
            raise UserError(
                f"{self.memory} is damaged ({describe(error)}). Correct it, or delete it and give "
                "the flags again."
            ) from None

    def store(self, section: str, values: dict[str, Any]) -> None:
        if (stored := self.stored()).get(section) != values:
            write_text(self.memory, json.dumps(stored | {section: values}, indent=2) + "\n")
            remembered_flags.remove_format_2(self.data)

    def remembered(self) -> dict[str, str]:
        """The recipe and the flags that prepare.sh last ran with."""
        values = self.stored().get("prepare", {})  # A user's edit may have left out the quotes.
        return {name: "" if value is None else as_text(value) for name, value in values.items()}

    def remember(self, values: Mapping[str, str]) -> None:
        self.store("prepare", {**self.remembered(), **values})

    def lang_dir(self) -> Path:
        """Return the tokenizer's folder that stage 2 last made, or else the only one there is."""
        for record in read_records(self.data / "lang.json"):
            return self.data / record["lang_dir"]
        found = sorted(path.parent for path in self.data.glob("lang_*/tokens.txt"))
        if len(found) > 1:
            raise UserError(f"{self.data} has several lang_* folders. Choose one with --lang-dir.")
        if not found:
            raise UserError(
                f"{self.data} has no lang_*/tokens.txt. Run stage 2 first: prepare.sh --stage 2"
            )
        return found[0]

    @staticmethod
    def save_tokens(lang_dir: Path, save: Callable[[Path], list[Path]], stamp: Stamp) -> None:
        """Replace the tokenizer's files together. The last tokenizer may have had others."""
        # Another model that stayed beside the new tokens would be loaded with them.
        refuse_foreign([lang_dir / "bpe.model", lang_dir / "bbpe.model"], FOREIGN_DATA_FIX)
        with replacing(lang_dir, stale=["[!.]*"], fix=FOREIGN_DATA_FIX) as draft:
            names = [path.name for path in save(draft)]
        stamp.write(lang_dir / name for name in names)

    def set_lang_dir(self, lang_dir: Path) -> None:
        write_text(self.data / "lang.json", json.dumps({"lang_dir": lang_dir.name}) + "\n")


@dataclass(frozen=True)
class Manifests:
    """One corpus's manifests of one kind, such as `fbank/aishell_cuts_PART.jsonl.gz`."""

    folder: Path
    corpus: str
    kind: str = "cuts"

    def path(self, part: str) -> Path:
        return self.folder / f"{self.corpus}_{self.kind}_{part}.jsonl.gz"

    @property
    def _listing(self) -> Path:
        return self.folder / f"{self.corpus}_parts.json"

    def set_parts(self, parts: Sequence[str] | None) -> None:
        """Record the parts that belong together, or None while they are being written."""
        if read_records(self._listing) != [{"parts": parts}]:
            write_text(self._listing, json.dumps({"parts": parts}) + "\n")

    def parts(self) -> list[str]:
        """Return the prepared parts. In a folder that icefall wrote, these are all that it has."""
        records = read_records(self._listing)
        if records:
            parts = records[0]["parts"]
        else:
            prefix, suffix = self.path("\n").name.split("\n")
            names = (path.name for path in self.folder.glob(f"{prefix}*{suffix}"))
            parts = sorted(name[len(prefix) : -len(suffix)] for name in names)
        if parts is None:
            raise UserError(f"{self.folder}: stage 1 did not finish. Run prepare.sh --stage 1")
        for path in [self.path(part) for part in parts or ["*"]]:
            if not path.is_file():
                raise UserError(f"{path} is missing. Run stages 0 and 1 first: prepare.sh")
        return parts
