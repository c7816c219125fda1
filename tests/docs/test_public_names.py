"""The names that the reference promises, and the help that must not wait for torch."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

import pytest

import nunatak
from helpers import ROOT, run
from nunatak.cli.main import COMMANDS

_, TOP, MODULES, *_ = (ROOT / "docs/reference/python-api.md").read_text().split("\n## ")
MODULE_ROWS = re.findall(r"^\| `(\S+)` \| (.*) \|", MODULES, re.MULTILINE)


def test_the_page_lists_exactly_the_names_of_the_package():
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", TOP, re.MULTILINE)))
    assert sorted(listed) == sorted(nunatak.__all__)
    assert all(getattr(nunatak, name).__doc__ for name in listed)


@pytest.mark.parametrize(("module", "names"), MODULE_ROWS)
def test_each_listed_module_defines_its_names(module, names):
    """The source is read and not imported, since one of the modules needs k2."""
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
    defined = {getattr(node, "name", None) for node in tree.body}
    defined |= {ast.unparse(node.targets[0]) for node in tree.body if isinstance(node, ast.Assign)}
    assert set(re.findall(r"`(\w+)`", names)) <= defined


def test_the_page_lists_all_that_the_recipes_import():
    listed = {f"nunatak.{name}" for name in nunatak.__all__}
    for module, names in MODULE_ROWS:
        listed |= {module, *(f"{module}.{name}" for name in re.findall(r"`(\w+)`", names))}
    scripts = [*ROOT.glob("egs/*/*/*.py"), *ROOT.glob("egs/*/*/zipformer/*.py")]
    imported = {
        f"{node.module}.{alias.name}"
        for script in scripts
        for node in ast.walk(ast.parse(script.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nunatak")
        for alias in node.names
    }
    assert imported and imported - listed == set()


SCRIPTS = [
    [path]
    for name in ("train", "decode", "synthesize")
    for path in sorted(ROOT.glob(f"egs/*/*/{name}.py"))
]
SCRIPTS += [
    ["-m", "nunatak", name] for name in COMMANDS if name not in ("prepare", "train", "decode")
]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda words: "-".join(Path(words[-1]).parts[-3:]))
def test_help_imports_nothing_slow(script):
    output = run(sys.executable, "-X", "importtime", *script, "--help")
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", output, re.MULTILINE))
    assert "usage:" in output and "argparse" in imported
    assert not imported & {"torch", "lhotse", "scipy", "matplotlib"}
