"""The scripts in tools/, which use the library's internals and so break when those change."""

import ast
import re
import sys

import pytest

from helpers import ROOT, run

TOOLS = ROOT / "tools"
SCRIPTS = [path for path in sorted(TOOLS.rglob("*.py")) if "__main__" in path.read_text()]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(TOOLS)))
def test_every_script_starts(script, tmp_path):
    summary = ast.get_docstring(ast.parse(script.read_text())).split()[:5]
    assert " ".join(summary) in " ".join(run(script, "--help", cwd=tmp_path).split())


def test_every_tool_that_a_script_or_page_names_exists():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("egs/*/*/README.md")]
    pages = [page for page in pages if page.name != "CHANGELOG.md"]
    text = "".join(path.read_text() for path in [*pages, *SCRIPTS, *TOOLS.glob("*.s*")])
    named = set(re.findall(r"\btools/([\w/]+\.(?:py|sh|sbatch))", text))
    assert len(named) > 10 and not {name for name in named if not (TOOLS / name).is_file()}


@pytest.mark.slow
def test_seeded_random_kills_all_resume_to_the_same_bits(work):
    flags = ["--work-dir", work, "--kills", 3, "--steps", 12, "--seed", 5]
    assert "3 of 3 bit-identical" in run(sys.executable, TOOLS / "chaos.py", *flags)


def test_plan_stays_balanced_on_many_ranks(prepared):
    cuts = prepared / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"
    output = run(sys.executable, TOOLS / "simulate_plan.py", "--cuts", cuts, "--hours", 200)
    rows = re.findall(r"^\| (\d+) \| \[\d+\] \| ([\d.]+)%", output, re.M)
    assert [ranks for ranks, _ in rows] == ["8", "64", "512"]
    assert all(float(excess) < 15 for _, excess in rows)
