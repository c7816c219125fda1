"""Finding and reading YAML configs, whose keys are flags without the leading dashes."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from nunatak.config import options_of, suggestion
from nunatak.errors import UserError
from nunatak.files import read_lines

MAX_CONFIG_LINES = 10_000
_PACKAGE = Path(__file__).parents[1]
# The configs that all recipes share. An installed package carries them under _tree/.
SHARED_CONFIGS = (
    _PACKAGE / "_tree/shared" if (_PACKAGE / "_tree").is_dir() else _PACKAGE.parent
) / "conf"


def find_config(name: str, *folders: Path, other_than: Collection[Path] = ()) -> Path:
    """A YAML file, by its name in one of `folders` or among the shared configs, or by its path."""
    folders, given = (*folders, SHARED_CONFIGS), Path(name).expanduser()
    candidates = [*(folder / f"{name}.yaml" for folder in folders), given]
    if given.parent.name == "conf" and (given.parents[1] / "train.py").is_file():
        candidates.append(SHARED_CONFIGS / given.name)  # Each recipe once had its own copy.
    for path in candidates:
        if path.is_file() and path.resolve() not in other_than:
            return path.absolute()
    names = sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})
    raise UserError(f"there is no config {name!r}. Give a YAML file or one of: {', '.join(names)}.")


def read_config(
    path: Path, groups: Sequence[type], conf_dir: Path, _users: tuple[Path, ...] = ()
) -> dict[Path, dict[str, Any]]:
    """The values that a config and each of its bases set, by file, with the config's own last.

    A base is looked for beside the config, in the recipe's `conf_dir`, and among the shared
    configs. So `base: tiny` in a recipe's `tiny.yaml` means the shared one.
    """
    if path.resolve() in _users:
        raise UserError(f"{path}: it is its own base. Remove one `base` line.")
    options, users = options_of(groups), (*_users, path.resolve())
    layers: dict[Path, dict[str, Any]] = {}
    values: dict[str, Any] = {}
    for place, key, text in _read_yaml(path):
        name = key.lower().lstrip("-").replace("-", "_")
        if name == "base" and isinstance(text, str):
            folders = [conf_dir] if path.parent == SHARED_CONFIGS else [path.parent, conf_dir]
            beside = path.parent / text
            try:
                if beside.is_file() or ("/" in text and beside.parent.name == "conf"):
                    base = find_config(str(beside))
                else:
                    base = find_config(text, *folders, other_than=users)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            layers |= read_config(base, groups, conf_dir, users)
        elif name == "base":
            raise UserError(f"{place}: base takes one config, as in `base: tiny`.")
        elif name not in options:
            raise UserError(f"{place}: unknown key {key!r}. {suggestion(name, options, '')}")
        elif name in values:
            raise UserError(f"{place}: {key} is set twice. Remove one.")
        else:
            values[name] = options[name].convert(text, f"{place}: {key}")
    return layers | {path: values}


def config_layers(
    path: Path,
    groups: Sequence[type],
    conf_dir: Path,
    flags: Mapping[str, Any],
    *,
    keeps_adamw: bool,
) -> list[dict[str, Any]]:
    """A config's layers, bases first, with `NAME-CHOICE.yaml` laid on top of each `NAME.yaml`.

    CHOICE is the value of --optimizer, then of --encoder and then of --model, from the flags or
    else the config. With --use-transducer, `transducer` comes last. With `keeps_adamw`, a shared
    config's default of Muon gives way to AdamW.
    """
    files = read_config(path, groups, conf_dir)
    for file, values in files.items():
        is_default = file.parent == SHARED_CONFIGS and not file.stem.endswith("-muon")
        if keeps_adamw and is_default and values.get("optimizer") == "muon":
            values["optimizer"] = "adamw"
    chosen = ChainMap(dict(flags), *reversed(files.values()))
    models = [chosen.get("optimizer"), chosen.get("encoder"), chosen.get("model", "ctc")]
    models.append(chosen.get("use_transducer") and "transducer")
    layers: list[dict[str, Any]] = []
    waiting: list[Path] = []
    for file, values in files.items():
        layers.append(values)
        waiting += (
            file.with_stem(f"{file.stem}-{model}") for model in models if model and "/" not in model
        )
        # A shared config's variants wait for the recipe's changes to that config, and so win.
        if file.parent != SHARED_CONFIGS or conf_dir / file.name not in files:
            for variant in filter(Path.is_file, waiting):
                if variant not in files:
                    layers.append(read_config(variant, groups, conf_dir)[variant])
                    layers[-1].pop("model", None)  # The model is already chosen.
            waiting.clear()
    return layers


def _read_yaml(path: Path) -> Iterator[tuple[str, str, str | list[str] | None]]:
    """Yield each key's file and line, the key, and its value.

    Values stay text, so that `1e-3` and `no` mean what they do in a flag.
    """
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
