"""Finding and reading YAML configs, whose keys are flags without the leading dashes.

A config may build on a `base`, and may hold sections such as `if encoder is zipformer:`.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nunatak.config import Flags, Option, Settings, options_of, suggestion
from nunatak.errors import UserError
from nunatak.files import read_lines
from nunatak.runtime.migrations.configs import named_variants

MAX_CONFIG_LINES = 10_000
_PACKAGE = Path(__file__).parents[1]
# The configs that all recipes share. An installed package carries them under _tree/.
SHARED_CONFIGS = (
    _PACKAGE / "_tree/shared" if (_PACKAGE / "_tree").is_dir() else _PACKAGE.parent
) / "conf"
_FORMER_CONFIGS = SHARED_CONFIGS / "former"  # Stored configs and commands may name these.
_CONDITION = re.compile(r"if\s+(.+?)\s+is\s+(not\s+)?(\S+)", re.IGNORECASE)
_MODEL_CHOICES = ("encoder", "model", "use_transducer")


class UnknownKey(UserError):
    """A config has a key that none of the option groups declares."""


class ForNewRuns(dict[str, Any]):
    """A layer that yields to a resumed run: from shared/conf, or written for one optimiser."""


class _Section(NamedTuple):
    """A file's plain keys, or those under `if OPTION [or OPTION] is [not] VALUE:`."""

    path: Path
    values: dict[str, Any]
    names: frozenset[str] = frozenset()
    value: Any = None
    is_negated: bool = False


def find_config(name: str, *folders: Path, other_than: Collection[Path] = ()) -> Path:
    """A YAML file, by its name in one of `folders` or among the shared configs, or by its path."""
    folders, given = (*folders, SHARED_CONFIGS), Path(name).expanduser()
    candidates = [*(folder / f"{name}.yaml" for folder in (*folders, _FORMER_CONFIGS)), given]
    is_of_recipe = given.parent.name == "conf" and (given.parents[1] / "train.py").is_file()
    if is_of_recipe or given.parent.resolve() == SHARED_CONFIGS.resolve():  # It may have moved.
        candidates += [SHARED_CONFIGS / given.name, _FORMER_CONFIGS / given.name]
    for path in candidates:
        if path.is_file() and path.resolve() not in other_than:
            return path.absolute()
    names = sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})
    raise UserError(f"there is no config {name!r}. Give a YAML file or one of: {', '.join(names)}.")


def config_layers(
    path: Path, groups: Sequence[type], conf_dir: Path, flags: Flags
) -> list[dict[str, Any]]:
    """The layers of a config, for `Settings`: each base's, then its plain keys, then its sections.

    A section's condition is tested on the flags, all plain keys and the sections before it.
    """
    options = options_of(groups)
    sections = _read_config(path, options, conf_dir)
    active = [section for section in sections if not section.names]
    for each in sections:
        if each.names:
            values = Settings(groups, *(s.values for s in active), flags).values
            if any(values[name] == each.value for name in each.names) != each.is_negated:
                active = [s for s in sections if s is each or s in active]
    return [
        ForNewRuns(section.values)
        if section.path.parent == SHARED_CONFIGS or "optimizer" in section.names
        else section.values
        for section in _with_named_variants(active, options, conf_dir, flags)
    ]


def _with_named_variants(
    sections: list[_Section], options: Mapping[str, Option], conf_dir: Path, flags: Flags
) -> Iterator[_Section]:
    """Follow each of the user's files with the variants that are stored beside it."""
    chosen: dict[str, Any] = {}
    for each in sections:
        if each.names.isdisjoint(_MODEL_CHOICES):
            is_shared = each.path.parent == SHARED_CONFIGS  # Its Conformer selects no variant.
            chosen |= {k: v for k, v in each.values.items() if not is_shared or v != "conformer"}
    starts = [index for index, section in enumerate(sections) if not section.names]
    files = [sections[index].path for index in starts]
    for path, start, end in zip(files, starts, [*starts[1:], None], strict=True):
        yield from sections[start:end]
        if SHARED_CONFIGS not in path.parents:
            for name, variant in named_variants(path, chosen | dict(flags), files):
                own = next(s for s in _read_config(variant, options, conf_dir) if s.path == variant)
                own.values.pop("model", None)  # The model is already chosen.
                yield _Section(variant, own.values, frozenset([name]))


def _read_config(
    path: Path, options: Mapping[str, Option], conf_dir: Path, users: tuple[Path, ...] = ()
) -> list[_Section]:
    """The sections of a config and of its bases, in the order in which they apply."""
    if path.resolve() in users:
        raise UserError(f"{path}: it is its own base. Remove one `base` line.")
    users = (*users, path.resolve())
    bases: list[_Section] = []
    own = [_Section(path, {})]
    for place, key, node in _entries(path, _read_yaml(path)):
        if condition := _CONDITION.fullmatch(key):
            if not isinstance(node, yaml.MappingNode):
                raise UserError(f"{place}: `{key}:` needs indented `key: value` lines below it.")
            names = [_option_name(word, place, options) for word in condition[1].split(" or ")]
            value = options[names[0]].convert(condition[3], f"{place}: {condition[1]}")
            own.append(_Section(path, {}, frozenset(names), value, bool(condition[2])))
            for entry in _entries(path, node):
                _set(own[-1].values, *entry, options)
            if names == ["use_lora"] and value != bool(condition[2]):
                own[-1].values["use_lora"] = True  # marks a learning rate here as LoRA's
        elif key.lower().lstrip("-") == "base":
            base = _find_base(_text(place, key, node), place, path, conf_dir, users)
            bases += [s for s in _read_config(base, options, conf_dir, users) if s not in bases]
        else:
            _set(own[0].values, place, key, node, options)
    # A recipe's edition of a shared config tunes the model that it chooses, so the shared sections
    # for other models come after its plain keys.
    late = [
        section
        for section in bases
        if (path.parent, section.path) == (conf_dir, SHARED_CONFIGS / path.name)
        and section.names.intersection(_MODEL_CHOICES)
        and section.value not in map(own[0].values.get, section.names)
    ]
    return [*(section for section in bases if section not in late), own[0], *late, *own[1:]]


def _find_base(name: Any, place: str, path: Path, conf_dir: Path, users: tuple[Path, ...]) -> Path:
    """Look beside the config, in the recipe's `conf_dir`, and among the shared configs.

    So `base: tiny` in a recipe's `tiny.yaml` means the shared one.
    """
    if not isinstance(name, str):
        raise UserError(f"{place}: base takes one config, as in `base: tiny`.")
    folders = [conf_dir] if SHARED_CONFIGS in path.parents else [path.parent, conf_dir]
    beside = path.parent / name
    try:
        if beside.is_file() or ("/" in name and beside.parent.name == "conf"):
            return find_config(str(beside))
        return find_config(name, *folders, other_than=users)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _option_name(key: str, place: str, options: Mapping[str, Option]) -> str:
    name = key.lower().lstrip("-").replace("-", "_")
    if name not in options:
        raise UnknownKey(f"{place}: unknown key {key!r}. {suggestion(name, options, '')}")
    return name


def _set(
    values: dict[str, Any], place: str, key: str, node: yaml.Node, options: Mapping[str, Option]
) -> None:
    text, name = _text(place, key, node), _option_name(key, place, options)
    if name in values:
        raise UserError(f"{place}: {key} is set twice. Remove one.")
    values[name] = options[name].convert(text, f"{place}: {key}")


def _text(place: str, key: str, node: yaml.Node) -> str | list[str] | None:
    """Values stay text, so that `1e-3` and `no` mean what they do in a flag."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise UserError(
            f"{place}: {key!r} has nested keys. Keys are flat, as flags are, but for one level "
            "under a condition such as `if encoder is zipformer:`."
        )
    if isinstance(node, yaml.SequenceNode):
        return [item.value for item in items]
    return None if node.tag.endswith(":null") else node.value


def _entries(path: Path, mapping: yaml.Node | None) -> Iterator[tuple[str, str, yaml.Node]]:
    """Yield each key's file and line, the key, and its value."""
    for key, node in mapping.value if mapping else []:
        place = f"{path}:{key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{place}: write one `key: value` a line.")
        yield place, key.value, node


def _read_yaml(path: Path) -> yaml.Node | None:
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
    return root
