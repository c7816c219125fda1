"""Flags, YAML keys and help from one declaration: the fields of a dataclass."""

import argparse
import dataclasses
import difflib
import math
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import yaml

from nunatak.errors import UserError
from nunatak.files import read_lines

Group = TypeVar("Group")
# result: changes what is learned or decoded. run: the same on all ranks. host: free to differ.
# call: belongs to one invocation, such as a folder, and is not written to a config.
Scope = Literal["result", "run", "host", "call"]

MAX_CONFIG_LINES = 10_000
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "t", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "off", "0"), False
)


def option(
    default: Any,
    help: str,
    *,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    scope: Scope = "result",
    replaces: str | None = None,
    alone: str | None = None,
    takes_auto: bool = False,
    verbatim: bool = False,
) -> Any:
    """A dataclass field that is a flag. Setting it unsets `replaces` in the layers below.

    `alone` is what the flag means with no value. With `takes_auto`, `auto` leaves the field at its
    default, and `Settings.is_auto` tells. With `verbatim`, `none` is a word like any other.
    """
    metadata = {"help": help, "range": (at_least, at_most), "scope": scope, "replaces": replaces}
    forms = {"alone": alone, "takes_auto": takes_auto, "verbatim": verbatim}
    return dataclasses.field(default=default, metadata=metadata | forms)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Option:
    def __init__(self, field: dataclasses.Field[Any], kind: Any) -> None:
        # Not the field itself, which cannot be pickled for a spawned rank.
        self.name, self.default, self.metadata = field.name, field.default, dict(field.metadata)
        self.is_optional = typing.get_origin(kind) in (types.UnionType, typing.Union)
        self.kind = typing.get_args(kind)[0] if self.is_optional else kind
        self.is_list = typing.get_origin(self.kind) is tuple
        if self.is_list:
            self.kind = typing.get_args(self.kind)[0]
        self.choices = typing.get_args(self.kind)  # of a Literal

    def convert(self, text: str | list[str] | None, source: str) -> Any:
        is_none = isinstance(text, str) and text.lower() == "none" and not self.metadata["verbatim"]
        if text is None or (is_none and self.is_optional and "none" not in self.choices):
            if self.is_optional:
                return None
            raise UserError(f"{source} needs a value.")
        if self.is_list:
            items = [text] if isinstance(text, str) else text
            words = " ".join(items).replace(",", " ").split()
            return tuple(self._convert_one(word, source) for word in words)
        if isinstance(text, list):
            raise UserError(f"{source} takes one value, not a list.")
        return self._convert_one(text, source)

    def _convert_one(self, text: str, source: str) -> Any:
        if self.metadata["takes_auto"] and text.lower() == "auto":
            return "auto"
        if self.choices:
            for choice in self.choices:
                if choice.lower() == text.lower():
                    return choice
            raise UserError(f"{source} is {text!r}. Use one of: {', '.join(self.choices)}.")
        if self.kind is bool:
            if text.lower() not in _BOOLEANS:
                raise UserError(f"{source} is {text!r}. Use true or false.")
            return _BOOLEANS[text.lower()]
        if self.kind is Path:
            if not text:
                raise UserError(f"{source} is empty. Give a path.")
            return Path(text).expanduser().absolute()
        return text if self.kind is str else self._convert_number(text, source)

    def _convert_number(self, text: str, source: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (self.kind is int and not value.is_integer()):
            wanted = "a whole number" if self.kind is int else "a number, such as 0.5"
            raise UserError(f"{source} is {text!r}. Use {wanted}.")
        low, high = self.metadata["range"]
        if not low <= value <= high:
            bound = f"at least {low:g}" if value < low else f"at most {high:.10g}"
            raise UserError(f"{source} is {text}. It must be {bound}.")
        return self.kind(value)

    def add_to(self, parser: "argparse._ActionsContainer") -> None:
        default = _plain(self.default)
        if isinstance(default, list):
            default = ",".join(map(str, default)) or None
        suffix = "" if default is None else f" (default: {str(default).lower()})"
        names = {bool: "BOOL", int: "N", float: "X", Path: "PATH", str: "TEXT"}
        parser.add_argument(
            flag(self.name),
            nargs="+" if self.is_list else "?" if self.metadata["alone"] else None,
            const=self.metadata["alone"],
            default=argparse.SUPPRESS,
            metavar="|".join(self.choices) or names[self.kind],
            help=(self.metadata["help"] + suffix).replace("%", "%%"),
        )


def _options(groups: Iterable[type]) -> dict[str, _Option]:
    return {
        field.name: _Option(field, typing.get_type_hints(group)[field.name])
        for group in groups
        for field in dataclasses.fields(group)
        if "help" in field.metadata
    }


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _suggestion(name: str, known: Iterable[str], prefix: str) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {prefix}{close[0].replace('_', '-')}?" if close else "See --help."


class Settings:
    """The values of several option groups. Each `override` is a layer that wins over the last."""

    def __init__(self, groups: Sequence[type]) -> None:
        self._options = _options(groups)
        self._values = {name: o.default for name, o in self._options.items()}

    def override(self, values: Mapping[str, Any]) -> None:
        values = {name: value for name, value in values.items() if name in self._options}
        for name, value in values.items():
            replaced = self._options[name].metadata["replaces"]
            if replaced in self._options and value is not None:
                self._values[replaced] = None
        self._values.update(values)

    def __getitem__(self, group: type[Group]) -> Group:
        names = [name for name in _options([group]) if not self.is_auto(name)]
        return group(**{name: self._values[name] for name in names})

    def is_auto(self, name: str) -> bool:
        return self._options[name].metadata["takes_auto"] and self._values[name] == "auto"

    def plain(self, *scopes: Scope) -> dict[str, Any]:
        """The values of the given scopes, as plain data."""
        return {
            name: _plain(value)
            for name, value in self._values.items()
            if self._options[name].metadata["scope"] in scopes
        }

    def to_yaml(self) -> str:
        """A config that repeats these settings, in any folder and under any launcher."""
        kept = self.plain("result", "run", "host")
        values = {name.replace("_", "-"): value for name, value in kept.items()}
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=False)


class Parser(argparse.ArgumentParser):
    """Parses the flags of option groups. A group's docstring is its heading in --help."""

    def __init__(
        self, groups: Sequence[type], description: str | None, prog: str | None = None
    ) -> None:
        super().__init__(prog, "%(prog)s [FLAGS]", description, allow_abbrev=False)
        self._options = _options(groups)
        for group in groups:
            section = self.add_argument_group((group.__doc__ or "").split("\n")[0].rstrip("."))
            for entry in _options([group]).values():
                entry.add_to(section)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def read(
        self, argv: Sequence[str] | None, advice: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """The flags that were given. `advice` answers flags that have no meaning here."""
        values, unknown = self.read_known(argv)
        if unknown:
            given = unknown[0].partition("=")[0]
            name = given.lstrip("-").replace("-", "_")
            hint = (advice or {}).get(name) or _suggestion(name, self._options, "--")
            kind = "flag" if given.startswith("-") else "argument"
            raise UserError(f"unknown {kind} {given}. {hint}")
        return values

    def read_known(self, argv: Sequence[str] | None) -> tuple[dict[str, Any], list[str]]:
        words = [self._dashed(word) for word in (sys.argv[1:] if argv is None else argv)]
        namespace, unknown = self.parse_known_args(words)
        values = vars(namespace)
        for name in values.keys() & self._options.keys():
            values[name] = self._options[name].convert(values[name], flag(name))
        return values, unknown

    def _dashed(self, word: str) -> str:
        name, equals, value = word.partition("=")
        is_option = name.startswith("--") and name[2:].replace("-", "_") in self._options
        return flag(name[2:]) + equals + value if is_option else word


def parse_flags(
    groups: Sequence[type], description: str | None, argv: Sequence[str] | None = None
) -> Settings:
    """Settings from the command line alone."""
    settings = Settings(groups)
    settings.override(Parser(groups, description).read(argv))
    return settings


def find_config(name: str, *folders: Path) -> Path:
    """A YAML file given by its path, or by its name in one of `folders`."""
    candidates = [folder / f"{name}.yaml" for folder in folders]
    for path in [*candidates, Path(name).expanduser()]:
        if path.is_file():
            return path.absolute()
    names = sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})
    raise UserError(f"there is no config {name!r}. Give a YAML file or one of: {', '.join(names)}.")


def read_config(
    path: Path, groups: Sequence[type], conf_dir: Path, _users: tuple[Path, ...] = ()
) -> list[dict[str, Any]]:
    """The layers of a YAML config, its `base` first. Keys are flags without the leading dashes."""
    if path.resolve() in _users:
        raise UserError(f"{path}: it is its own base. Remove one `base` line.")
    options = _options(groups)
    layers: list[dict[str, Any]] = []
    values: dict[str, Any] = {}
    for place, key, text in _read_yaml(path):
        name = key.lower().lstrip("-").replace("-", "_")
        if name == "base" and isinstance(text, str):
            beside = path.parent / text
            folders = [f for f in (path.parent, conf_dir) if f / f"{text}.yaml" != path]
            try:
                base = beside if beside.is_file() else find_config(text, *folders)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            layers += read_config(base, groups, conf_dir, (*_users, path.resolve()))
        elif name not in options:
            raise UserError(f"{place}: unknown key {key!r}. {_suggestion(name, options, '')}")
        elif name in values:
            raise UserError(f"{place}: {key} is set twice. Remove one.")
        else:
            values[name] = options[name].convert(text, f"{place}: {key}")
    return [*layers, values]


def _read_yaml(path: Path) -> Iterator[tuple[str, str, str | list[str] | None]]:
    """(file:line, key, value). Values stay text, so `1e-3` and `no` mean what they do in a flag."""
    lines: list[str] = []
    for number, line in read_lines(path):
        if number > MAX_CONFIG_LINES:
            raise UserError(f"{path}: a config has at most {MAX_CONFIG_LINES:,} lines.")
        lines += [""] * (number - len(lines) - 1) + [line.expandtabs(2).replace("\xa0", " ")]
    try:
        root = yaml.compose("\n".join(lines), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{path}:{mark.line + 1 if mark else 1}: not valid YAML "
            f"({getattr(error, 'problem', 'bad character')}). Write one `key: value` a line."
        ) from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}:{root.start_mark.line + 1}: write one `key: value` a line.")
    for key, node in root.value if root else []:
        place = f"{path}:{key.start_mark.line + 1}"
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in [key, *items]):
            raise UserError(f"{place}: {key.value!r} has nested keys. Keys are flat, as flags are.")
        if isinstance(node, yaml.SequenceNode):
            yield place, key.value, [item.value for item in items]
        else:
            yield place, key.value, None if node.tag.endswith(":null") else node.value
