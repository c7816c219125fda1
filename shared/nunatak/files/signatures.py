"""Recognises nunatak's files by their content, where no ledger lists them.

Checkpoints and manifests always say who wrote them. For the other kinds this is a migration:
releases up to format 2 kept no ledger, so their files are known by what only they put in them.
"""

import json
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

MEMORY_NAME = "remembered-flags.json"
_END_BYTES = 16_384
# A gzip header with no name, date or system, which neither lhotse nor the gzip program writes.
_MANIFEST_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"


def _head(path: Path) -> bytes:
    with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
        return file.read(_END_BYTES)
    return b""


def _tail(path: Path) -> bytes:
    with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _END_BYTES))
        return file.read()
    return b""


def _checkpoint_keys(path: Path) -> set[str] | None:
    """The identifying keys in a file from torch.save. None if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next((n for n in archive.namelist() if n.endswith("/data.pkl")), None)
            pickled = archive.read(name) if name else b""
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return None
    keys = ("format_version", "model", "identity", "averaged")
    return {key for key in keys if b"X%c\0\0\0%b" % (len(key), key.encode()) in pickled}


def _is_checkpoint(path: Path, by: str) -> bool:
    keys = _checkpoint_keys(path)
    if keys is None:
        return not by and _head(path)[30:].startswith(b"archive/data.pkl")
    is_trained = bool(keys & {"identity", "averaged"})
    return keys >= {"format_version", "model"} and not (by and is_trained)


def has_signature(path: Path, by: str, content: Path | None = None) -> bool:
    """True for the kinds of file that need no ledger. `content` stands in for a future `path`."""
    content = content or path
    if path.suffix == ".pt":
        return by in ("", "import-icefall") and _is_checkpoint(content, by)
    if path.name.endswith(".jsonl.gz"):
        return not by and _head(content).startswith(_MANIFEST_HEADER)
    if path.name.endswith("_left_out.tsv"):  # Even a stage 1 that refuses its corpus writes this.
        return not by and _begins(rb"\Z|([^\t\n]*\t){3}[^\n]+\n")(content)
    if path.name == MEMORY_NAME:  # Users may edit it.
        return not by and re.search(rb'"(prepare|train)"\s*:\s*\{', _head(content)) is not None
    return False


def _begins(pattern: bytes) -> Callable[[Path], bool]:
    return lambda path: re.match(pattern, _head(path), re.DOTALL) is not None


def _stamped_size(path: Path, stamp: str) -> int | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads(path.with_name(stamp).read_bytes())["outputs"][path.name])
    return None


def _is_stamped(path: Path) -> bool:
    stamps = ".tokens.done", f".{path.name}.done"
    return path.stat().st_size in (_stamped_size(path, stamp) for stamp in stamps)


def _is_feature_archive(path: Path) -> bool:
    size = _stamped_size(path, f".{path.stem}.done")
    if size is None:  # Stage 1 was interrupted at this shard.
        return path.with_name(f".{path.stem}.lock").exists()
    return size == path.stat().st_size


def _is_demo_file(path: Path) -> bool:
    for folder in path.parents:
        with suppress(OSError, ValueError, KeyError, TypeError):
            sizes = json.loads((folder.parent / f".{folder.name}.done").read_bytes())["outputs"]
            return bool(sizes[str(path.relative_to(folder.parent))] == path.stat().st_size)
    return False


def _is_settings_dump(path: Path, *neighbours: str) -> bool:
    """A dump of all settings, with no comment, beside a file that is written along with it."""
    if not any(path.with_name(name).exists() for name in neighbours):
        return False
    with suppress(yaml.YAMLError, UnicodeError, TypeError):
        values = yaml.safe_load(text := path.read_text(encoding="utf-8"))
        dumps = (yaml.safe_dump(values, sort_keys=False, allow_unicode=u) for u in (True, False))
        return text in dumps and {"max-bad-steps", "log-cut-ids", "dist-timeout"} <= set(values)
    return False


def _is_listed(name: str, listing: Path) -> bool:
    quoted = json.dumps(name, ensure_ascii=False).encode(errors="surrogateescape")
    return listing.is_file() and quoted in listing.read_bytes()


def _is_result(path: Path) -> bool:
    return _is_listed(re.sub("^errs-", "recogs-", path.name), path.with_name("results.jsonl"))


def _is_summary(path: Path) -> bool:
    """icefall's has the same name and form, but other rows."""
    row = re.match(r"settings\t.ER\n([^\t]+)", _head(path).decode(errors="replace"))
    part = path.stem.partition("-summary-")[2]
    return row is not None and _is_result(path.with_name(f"recogs-{part}-{row[1]}.txt"))


def _is_listed_media(path: Path) -> bool:
    folder = path.absolute().parent
    listing = folder.parent / f"{folder.name.removesuffix('-true')}.jsonl"
    return _is_listed(f"{folder.name}/{path.name}", listing)


def _is_exported_model(path: Path) -> bool:
    if path.suffix == ".safetensors":
        return _head(path)[8:].startswith(b'{"__metadata__":{"nunatak":')
    if path.name.startswith(("decoder", "joiner")):
        has_sizes = re.search(rb"\n\nvocab_size\x12.{2,12}\n\x0ccontext_size", _tail(path), re.S)
        return has_sizes is not None and _is_exported_model(path.with_name("encoder.onnx"))
    facts = rb"\n\x0carchitecture\x12.*\n\x0bsample_rate\x12.*\n\x0bfeature_dim\x12"
    return re.search(facts, _tail(path), re.DOTALL) is not None


def _is_exported_tokens(path: Path) -> bool:
    models = "model.onnx", "encoder.onnx", "model.safetensors"
    return any(_is_exported_model(path.with_name(name)) for name in models)


_is_page = _begins(rb"<!doctype html>\n.*\n<style>\n  body \{ font: 15px/1.45 [^\n]* #1c2530;")

# By command, the ends of the paths that the releases wrote, each with its test.
_RELEASED: dict[str, dict[str, Callable[[Path], bool]]] = {
    "": {
        "*_parts.json": _begins(rb'\{"parts": (null|\[.*\])\}\n\Z'),
        "*_summary.txt": _begins(rb"part +cuts +hours  shortest"),
        "feats-*.lca": _is_feature_archive,
        "lang.json": _begins(rb'\{"lang_dir": "[^"]*"\}\n\Z'),
        "lang_*/*": _is_stamped,
        "lm/lm.json": _begins(rb'\{(\}|"first": )'),
        "lm/*-gram.arpa": _is_stamped,
        "prepare.conf": _begins(rb"(.*\n)?recipe="),
        "train.json": _begins(rb'\{"recipe": .*"runs": '),
        "data/train.yaml": lambda path: _is_settings_dump(path, "train.json"),
        "config.yaml": lambda path: _is_settings_dump(path, "metrics.jsonl", "inputs.json"),
        "inputs.json": _begins(rb'\{"init-from": '),
        "metrics.jsonl": _begins(rb'\{"step": \d+, "epoch": [^\n]*"(\w+_per_s|valid_loss)"'),
        "media.jsonl": _begins(rb'\{"step": \d+, "epoch": \d+, "items": '),
        "media/step-*": _is_listed_media,
        "cuts-rank-*.jsonl": _begins(rb'\{"step": '),
        "mix.jsonl": _begins(rb'\{"name": "[^\n]*", "share": [^\n]*, "dev": \['),
        "left-out.tsv": _begins(rb"[^\t\n]+\t[0-9.e+]+ s\ttoo (short|long)"),
        "profile/trace-rank-*": lambda path: True,
        "results.jsonl": _begins(rb'\{"set": "[^\n]*"checkpoint": [^\n]*"rtfx": '),
        "recogs-*.txt": _is_result,
        "errs-*.txt": _is_result,
        "nbest-*.jsonl": _is_result,
        "?er-summary-*.txt": _is_summary,
        "audit.tsv": _begins(rb"id\tpart\tmisfit\tlabel\theard\n"),
        "*.htm*": _is_page,
        "synthesis/*.jsonl": _begins(rb'\{"id": [^\n]*"(true_seconds|synthesised)": '),
        "*.wav": lambda path: (
            path.absolute().parent.parent.name == "synthesis" and _is_listed_media(path)
        ),
    },
    "prepare": {"*": _is_demo_file},
    "export": {
        "tokens.txt": _is_exported_tokens,
        "*.onnx": _is_exported_model,
        "model.safetensors": _is_exported_model,
    },
    "import-icefall": {"*": lambda path: _is_checkpoint(path, "import-icefall")},
}


def is_from_release(path: Path, by: str) -> bool:
    """True if the file `path` looks as a release without ledgers wrote it."""
    place = f"{path.absolute().parent.name}/{path.name}"
    return any(
        fnmatchcase(place if "/" in pattern else path.name, pattern) and test(path)
        for pattern, test in _RELEASED.get(by, {}).items()
    )
