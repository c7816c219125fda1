"""The flags of stages 0 to 2, which prepare.sh and run.sh both read here.

Values are kept as text, for the shell and for the work folder's memory. "" is an unset value.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nunatak.config import Parser, as_text, flag, option, options_of
from nunatak.data.corpus import AsrDataModule, NoOptions
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.recipe.find import load_datamodule

Texts = dict[str, str]
HELP_FLAGS = ("-h", "--help", "--help-all")
NOT_REMEMBERED = ("stage", "stop_stage", "work_dir", "num_jobs", "features")


@dataclass(frozen=True)
class StagesConfig:
    """Corpus and stages."""

    corpus_dir: Path | None = option(None, "An unpacked corpus to use in place of a download.")
    demo: bool = option(False, "Use a small corpus of synthetic speech.")
    work_dir: Path | None = option(None, "Folder for data/ and exp/. It remembers the flags.")
    config: str | None = option(None, "Training config: tiny, small, large or a YAML file.")
    stage: int = option(0, "First stage to run.", at_least=-1)
    stop_stage: int = option(2, "Last stage to run.", at_least=0)


@dataclass(frozen=True)
class PrepareConfig:
    """Download, manifests and features."""

    parts: tuple[str, ...] = option((), "Prepare only these corpus parts, separated by commas.")
    mirror: str | None = option(None, "Download server with the same paths as the original.")
    num_jobs: int | None = option(None, "Processes for stage 1 (default: one per core)", at_least=1)
    features: str = option("all", "Features to compute: all, none, or I/N for job I of N.")
    max_bad_share: float = option(
        0.02, "Largest fraction of a training part to drop as unusable.", at_least=0, at_most=1
    )
    exclude: Path | None = option(None, "File of training ids to drop, as from nunatak audit.")


@dataclass(frozen=True)
class AsrPrepareConfig:
    """Noise, tokenizer and language model."""

    musan_dir: Path | None = option(None, "Noise folder (default: musan/ beside the corpus)")
    download_musan: bool = option(False, "Download MUSAN (11 GB) in stage 0.")
    tokenizer: Path | None = option(None, "SentencePiece model, tokens.txt or tokenizer.json.")
    lm: str | None = option(None, "ARPA file to use, or none for no LM.", verbatim=True)
    lm_text: Path | None = option(None, "LM training text (default: the transcripts)")
    lm_order: int = option(3, "Order of the n-gram LM.", at_least=1)
    hlg: Literal["auto", "true", "false"] = option(
        "auto", "Build the HLG in stage 2; auto does so if it needs under 3 GB."
    )


def _declared_group(helps: Mapping[str, str]) -> type:
    """An option group of the flags that a prepare.sh declares with `option`."""
    fields = {name: option(None, text, verbatim=True) for name, text in helps.items()}
    members = {"__doc__": "This recipe.", "__annotations__": dict.fromkeys(fields, str)}
    # Generated methods could not take a name that is a Python keyword.
    return dataclass(init=False, repr=False, eq=False)(type("Declared", (), members | fields))


def _absolute(text: str) -> str:
    return str(Path(text).expanduser().absolute())


class PrepareFlags:
    """The flags of one prepare.sh, built from the words that its `script_state` prints."""

    def __init__(self, recipe: Path, state: Sequence[str]) -> None:
        self.variables, helps = (dict(named(state, tag)) for tag in ("variable", "option"))
        module = load_datamodule(recipe)
        has_own = self.variables.get("has_module_options") == "true"
        own = getattr(module, "PrepareOptions", NoOptions) if has_own else NoOptions
        asr = [AsrPrepareConfig] if issubclass(module, AsrDataModule) else []
        self.groups = [StagesConfig, own, _declared_group(helps), PrepareConfig, *asr]
        self.module_options = list(options_of([own]))
        # A script may declare a built-in flag again for another default. Its type stays.
        self.options = options_of([StagesConfig, PrepareConfig, *asr, *self.groups])
        self.defaults = {
            name: self.variables.get(name) or self._as_text(name, entry.default)
            for name, entry in self.options.items()
        }

    @property
    def shown_defaults(self) -> Texts:
        """The defaults for --help, which must read the same on every machine."""
        return {name: text for name, text in self.defaults.items() if text and name != "num_jobs"}

    def _as_text(self, name: str, value: Any) -> str:
        if value is None:
            return "" if self.options[name].default is None else "none"
        return ",".join(map(as_text, value if isinstance(value, tuple) else [value]))

    def normalized(self, name: str, text: str, source: str) -> str:
        """Check a value, and give it one spelling that does not depend on the current folder."""
        entry = self.options[name]
        text = self._as_text(name, entry.convert(text, source) if text else entry.default)
        is_lm_file = name == "lm" and text != "none"
        is_path = name.endswith("_dir") or is_lm_file or (name == "config" and os.path.isfile(text))
        return _absolute(text) if text and is_path else text

    def read(self, argv: Sequence[str]) -> Texts:
        """The given flags. Each takes the next word, even one that begins with a dash."""
        texts: Texts = {}
        words, name = iter(argv), ""
        for word in words:
            if name and self.options[name].is_list and not word.startswith("-"):
                texts[name] += f",{word}"
                continue
            spelled, equals, text = word.partition("=")
            name = spelled.removeprefix("--").replace("-", "_")
            if not spelled.startswith("--") or name not in self.options:
                [fault] = Parser(self.groups, None).describe_unknown([word], {})
                raise UserError(f"{fault} With run.sh, flags for train.py go after `--`.")
            if (value := text if equals else next(words, None)) is None:
                raise UserError(f"{flag(name)} needs a value.")
            if name in texts and not self.options[name].is_list:
                raise UserError(
                    f"{flag(name)} is given twice, but it takes one value. Leave one out."
                )
            texts[name] = f"{texts[name]},{value}" if name in texts else value
        return {name: self.normalized(name, text, flag(name)) for name, text in texts.items()}

    def remembered(self, work: WorkDir) -> Texts:
        return {
            name: self.normalized(name, text, f"{work.memory}: {name}")
            for name, text in work.remembered().items()
            if name in self.options
        }

    def refuse_changes(self, values: Texts, names: Collection[str], work: WorkDir) -> None:
        """Refuse a new value for one of `names`, whose stage is not going to run."""
        remembered = self.defaults | self.remembered(work)
        for name in sorted(names):
            if not is_same(values[name], remembered[name]):
                raise UserError(
                    f"{work.data} was not prepared with {flag(name)} {values[name]}. Start from "
                    "--stage 0, or leave the flag out."
                )


def tagged(state: Sequence[str], tag: str) -> list[str]:
    """The texts of the words `tag:TEXT`."""
    return [word.partition(":")[2] for word in state if word.startswith(f"{tag}:")]


def named(state: Sequence[str], tag: str) -> list[tuple[str, str]]:
    """The names and texts of the words `tag:NAME=TEXT`."""
    return [word.partition("=")[::2] for word in tagged(state, tag)]


def is_same(value: str, remembered: str) -> bool:
    """Remembered paths are absolute, and a link to the same file counts as the same."""
    return value == remembered or (
        os.path.isabs(remembered) and os.path.realpath(value) == os.path.realpath(remembered)
    )
