"""Options are declared once, as the fields of a dataclass, which is called an option group.

A field's flag, its key in a YAML config, its help and its checks all come from that declaration.
"""

import argparse
import dataclasses
import difflib
import functools
import math
import sys
import textwrap
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import yaml

from nunatak.errors import UserError

Group = TypeVar("Group")
# A scope says what an option affects. `result` changes what is learned or decoded. `run` must be
# the same on all ranks. `host` may differ between machines. `call` belongs to one invocation, as
# a folder does, and is not written to a config.
Scope = Literal["result", "run", "host", "call"]
Flags = Mapping[str, Any]  # The options that the command line gave, by name.

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "t", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "off", "0"), False
)
_type_hints = functools.cache(typing.get_type_hints)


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
    """Declare a field of an option group. `tdnn_dim: int = option(...)` gives `--tdnn-dim`.

    Setting the option unsets the option named by `replaces`, if a config had set that one.
    `alone` is what the flag means with no value. With `takes_auto`, the word `auto` leaves the
    field at its default, and `Settings.is_auto` reports it. With `verbatim`, the word `none` is
    text and does not unset the option, and a list's items may hold spaces and commas.
    """
    metadata = {"help": help, "range": (at_least, at_most), "scope": scope, "replaces": replaces}
    forms = {"alone": alone, "takes_auto": takes_auto, "verbatim": verbatim}
    return dataclasses.field(default=default, metadata=metadata | forms)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Option:
    """One field of an option group. It turns the text of a flag or a key into a checked value."""

    def __init__(self, field: dataclasses.Field[Any], kind: Any, stays_unset: bool) -> None:
        # The field itself is not kept, because it cannot be pickled for a spawned rank.
        self.name, self.default, self.metadata = field.name, field.default, dict(field.metadata)
        if self.default is None and self.metadata["takes_auto"]:
            self.default = "auto"
        self.is_optional = typing.get_origin(kind) in (types.UnionType, typing.Union)
        self.kind = typing.get_args(kind)[0] if self.is_optional else kind
        self.is_optional |= stays_unset
        self.initial = None if stays_unset else self.default
        self.is_list = typing.get_origin(self.kind) is tuple
        if self.is_list:
            self.kind = typing.get_args(self.kind)[0]
        self.choices = typing.get_args(self.kind)  # Only a Literal has these.
        self.is_list_elsewhere = False  # Another group declares the same name as a list.

    def convert(self, text: str | list[str] | None, source: str) -> Any:
        is_none = isinstance(text, str) and text.lower() == "none" and not self.metadata["verbatim"]
        if text is None or (is_none and self.is_optional and "none" not in self.choices):
            if self.is_optional:
                return None
            raise UserError(f"{source} needs a value.")
        if self.is_list and self.metadata["verbatim"]:
            return (text,) if isinstance(text, str) else tuple(text)
        has_several = isinstance(text, list) or "," in text
        if self.is_list or (self.is_list_elsewhere and has_several):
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
                words = "auto, true" if self.metadata["takes_auto"] else "true"
                raise UserError(f"{source} is {text!r}. Use {words} or false.")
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

    def help(self, values: Mapping[str, Any]) -> str:
        """The help text, ending with the value in force: that in `values`, or else the default."""
        text, value = self.metadata["help"], values.get(self.name, self.initial)
        if value == self.initial:
            value = self.default
        if value is None or value == ():
            return text
        shown = ",".join(map(as_text, value if isinstance(value, tuple) else [value]))
        return f"{text.partition(' (default: ')[0]} (default: {shown})"

    def add_to(self, parser: "argparse._ActionsContainer", help: str) -> None:
        names = {bool: "BOOL", int: "N", float: "X", Path: "PATH", str: "TEXT"}
        parser.add_argument(
            flag(self.name),
            action="extend" if self.is_list else "append",  # Repeats are kept, to be refused.
            nargs="+" if self.is_list else "?" if self.metadata["alone"] else None,
            const=self.metadata["alone"],
            default=argparse.SUPPRESS,
            metavar="|".join(self.choices) or names[self.kind],
            help=help.replace("%", "%%"),
        )


def options_of(groups: Iterable[type]) -> dict[str, Option]:
    """The groups' options by name. Groups may share a name, and its first declaration counts.

    In a group with the class variable `stays_unset`, an option is None until a layer sets it.
    """
    options: dict[str, Option] = {}
    for group in groups:
        kinds, stays_unset = _type_hints(group), getattr(group, "stays_unset", False)
        for field in dataclasses.fields(group):
            if "help" in field.metadata:
                entry = Option(field, kinds[field.name], stays_unset)
                first = options.setdefault(field.name, entry)
                first.is_list_elsewhere |= entry.is_list and not first.is_list
    return options


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def as_text(value: Any) -> str:
    """Write a value as its flag would. A list of equal values means the same as one of them."""
    values = value if isinstance(value, tuple) else (value,)
    words = [str(each).lower() if isinstance(each, bool) else str(each) for each in values]
    return ",".join(words if len(set(words)) > 1 else words[:1])


def suggestion(name: str, known: Iterable[str], prefix: str) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {prefix}{close[0].replace('_', '-')}?" if close else "See --help."


def refuse_all(faults: Sequence[str]) -> None:
    """Report all the faults of a command line at once, so that one edit can fix it."""
    if len(faults) > 1:
        raise UserError("\n  ".join([f"{len(faults)} flags cannot be used:", *faults]))
    if faults:
        raise UserError(faults[0])


def refuse_idle_flags(flags: Flags, causes: Mapping[str, Any]) -> None:
    """Refuse a flag for which `causes` has a reason why it would have no effect."""
    for name, cause in causes.items():
        if cause and name in flags:
            raise UserError(f"{flag(name)} has no effect with {cause}. Leave one of them out.")


def from_values(group: type[Group], values: Mapping[str, Any]) -> Group:
    """A dataclass from those of `values` that are its fields. JSON's lists become tuples again."""
    names = {field.name for field in dataclasses.fields(group)}  # type: ignore[arg-type]
    own = {name: value for name, value in values.items() if name in names}
    return group(**{name: tuple(v) if isinstance(v, list) else v for name, v in own.items()})


def from_keywords(groups: Sequence[type], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check a Python caller's options as their flags would be checked. None means not given."""
    options, given = options_of(groups), {k: v for k, v in keywords.items() if v is not None}
    for name in given.keys() - options.keys():
        raise UserError(f"unknown flag {flag(name)}. {suggestion(name, options, '--')}")
    texts = {k: ",".join(map(str, v)) if isinstance(v, tuple) else str(v) for k, v in given.items()}
    return {name: options[name].convert(text, flag(name)) for name, text in texts.items()}


class Settings:
    """The frozen values of several option groups. `settings[Group]` gives one group's dataclass.

    The values begin as the defaults, and each of `layers` overrides those before it.
    """

    def __init__(self, groups: Sequence[type], *layers: Mapping[str, Any]) -> None:
        self.groups, self.layers, self._options = groups, layers, options_of(groups)
        values = {name: entry.initial for name, entry in self._options.items()}
        for layer in layers:
            known = {name: value for name, value in layer.items() if name in self._options}
            for name, value in known.items():
                replaced = self._options[name].metadata["replaces"]
                if replaced in self._options and value is not None:
                    values[replaced] = None
            values.update(known)
        self.values: Mapping[str, Any] = values

    def __getitem__(self, group: type[Group]) -> Group:
        values = {name: value for name, value in self.values.items() if not self.is_auto(name)}
        for name, own in options_of([group]).items():
            if name in values and self._options[name].is_list_elsewhere:
                values[name] = self._in_form_of(own)
        return from_values(group, values)

    def _in_form_of(self, own: Option) -> Any:
        """A size that is a list for one encoder and a number for another, as `own` declares it."""
        value = self.values[own.name]
        items = value if isinstance(value, tuple) else (value,)
        if not any(own.name in layer for layer in self.layers):
            return own.default
        return items if own.is_list else items[0] if len(items) == 1 else own.default

    def is_auto(self, name: str) -> bool:
        return self._options[name].metadata["takes_auto"] and self.values[name] == "auto"

    def plain(self, *scopes: Scope) -> dict[str, Any]:
        """The values of the given scopes, as plain data."""
        return {
            name: _plain(value)
            for name, value in self.values.items()
            if self._options[name].metadata["scope"] in scopes
        }

    def to_yaml(self) -> str:
        """A config that repeats these settings, in any folder and under any launcher."""
        kept = self.plain("result", "run", "host")
        values = {name.replace("_", "-"): value for name, value in kept.items()}
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=False)


# A rule reads the settings so far and the flags. It refuses them, or returns values that override
# them, so it must leave out a name whose flag should win.
Rule = Callable[[Settings, Flags], Mapping[str, Any] | None]


def resolve(settings: Settings, flags: Flags, rules: Iterable[Rule]) -> Settings:
    """Apply `rules` in order. Each one's values become a further layer."""
    for rule in rules:
        if values := rule(settings, flags):
            settings = Settings(settings.groups, *settings.layers, values)
    return settings


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Wraps at 100 columns, and never inside a flag's name or `(default: X)`."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30, width=100)

    def _split_lines(self, text: str, width: int) -> list[str]:
        glued = text.replace("(default: ", "(default:\xa0")
        lines = textwrap.wrap(glued, width, break_on_hyphens=False, break_long_words=False)
        return [line.replace("\xa0", " ") for line in lines]


class Parser(argparse.ArgumentParser):
    """Parses the flags of option groups. The first line of a group's docstring is its heading.

    --help opens with the options that `common` names, in that order. It lists only those in
    `listed`, if that is given, and shows `values` in place of the defaults.
    """

    def __init__(
        self,
        groups: Sequence[type],
        description: str | None,
        prog: str | None = None,
        *,
        common: Sequence[str] = (),
        listed: Collection[str] | None = None,
        values: Mapping[str, Any] = types.MappingProxyType({}),
    ) -> None:
        super().__init__(
            prog,
            "%(prog)s [FLAGS]",
            description,
            formatter_class=_HelpFormatter,
            conflict_handler="resolve",  # A recipe's scripts replace --help.
            allow_abbrev=False,
            add_help=False,
        )
        self._options = options_of(groups)
        sections = [("Common flags", list(common))]
        for group in groups:
            sections.append(((group.__doc__ or "").split("\n")[0], list(options_of([group]))))
        waiting = dict(self._options)
        for heading, names in sections:
            section = self.add_argument_group(heading.rstrip("."))
            for name in filter(waiting.__contains__, names):
                entry, is_listed = waiting.pop(name), listed is None or name in listed
                text = entry.help(values) if is_listed else argparse.SUPPRESS
                entry.add_to(section, text)
        self.last_section = self.add_argument_group("Information")
        self.last_section.add_argument("-h", "--help", action="help", help="Show this and exit.")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def read(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """The values of the flags that were given."""
        values, unknown = self.read_known(argv)
        refuse_all(self.describe_unknown(unknown, {}))
        return values

    def read_with_paths(self, argv: Sequence[str]) -> tuple[dict[str, Any], list[Path]]:
        """The values of the flags that were given, and the other words, which name files."""
        values, words = self.read_known(argv)
        refuse_all(self.describe_unknown([word for word in words if word.startswith("--")], {}))
        return values, [Path(word) for word in words]

    def describe_unknown(self, words: Sequence[str], advice: Mapping[str, str]) -> list[str]:
        """Return a message for each unknown flag in `words`. `advice` says what to use instead."""
        messages = []
        for word in [*words[:1], *(word for word in words[1:] if word.startswith("--"))]:
            given = word.partition("=")[0]
            name = given.lstrip("-").replace("-", "_")
            hint = advice.get(name) or suggestion(name, self._options, "--")
            kind = "flag" if given.startswith("-") else "argument"
            messages.append(f"unknown {kind} {given}. {hint}")
        return messages

    def read_known(self, argv: Sequence[str] | None) -> tuple[dict[str, Any], list[str]]:
        """The values of the known flags that were given, and the words that are left."""
        words = [self._dashed(word) for word in (sys.argv[1:] if argv is None else argv)]
        namespace, unknown = self.parse_known_args(words)
        values = vars(namespace)
        for name in values.keys() & self._options.keys():
            entry, texts = self._options[name], values[name]
            if len(texts) > 1 and not entry.is_list:
                raise UserError(
                    f"{flag(name)} is given twice, as {texts[0]} and as {texts[1]}, but it takes "
                    "one value. Leave one out."
                )
            values[name] = entry.convert(texts if entry.is_list else texts[0], flag(name))
        return values, unknown

    def _dashed(self, word: str) -> str:
        name, equals, value = word.partition("=")
        is_option = name.startswith("--") and name[2:].replace("-", "_") in self._options
        return flag(name[2:]) + equals + value if is_option else word


def parse_flags(
    groups: Sequence[type], description: str | None, argv: Sequence[str] | None = None
) -> Settings:
    """Settings from the command line alone, with no config."""
    return Settings(groups, Parser(groups, description).read(argv))
