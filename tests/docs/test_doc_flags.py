"""Every flag in the docs' shell blocks is listed in the help of the command that it is given to."""

import functools
import re
import sys

from helpers import ROOT, run

# The new-* pages add flags of their own, and other tests run them as written.
PAGES = [ROOT / "README.md", ROOT / "RESULTS.md", *ROOT.glob("egs/*/*/README.md")]
PAGES += [page for page in ROOT.glob("docs/**/*.md") if not page.name.startswith("new-")]
DECLARED_IN_A_GUIDE = {"--tdnn-dim"}
FLAG = r"(?<![\w-])--[a-z][\w-]*"
COMMAND = r"(run\.sh|prepare\.sh|train\.py|decode\.py|synthesize\.py|nunatak [a-z-]+)(?= )(.*)"


@functools.cache
def flags_of(command, recipe):
    """The flags in a command's help. `run.sh` passes the later stages' flags on."""
    [folder] = ROOT.glob(f"egs/{recipe}/*/")
    if command.endswith(".py"):
        words = [folder / command, "--help-all"]
    elif command == "run.sh":
        words = ["-m", "nunatak", "run", "--recipe", recipe, "--help-all"]
    elif command == "prepare.sh":
        words = ["-m", "nunatak", "prepare", "--recipe", recipe, "--help"]
    else:
        words = ["-m", *command.split(), "--help"]
    return set(re.findall(FLAG, run(sys.executable, *words)))


def command_lines(page):
    for language, block in re.findall(
        r"^```(sh|console)\n(.*?)^```", page.read_text(), re.M | re.S
    ):
        for line in block.replace("\\\n", " ").splitlines():
            if language == "sh" or line.startswith("$ "):
                yield line.partition("#")[0]


def unknown_flags(line, recipe):
    if not (found := re.search(COMMAND, line)) or re.search(
        r"zipformer/\w+\.py|tools/\S+\.py", line
    ):
        return set()
    command, rest = found.groups()
    if named := re.search(r"(?:--recipe |egs/)(\w+)", line):
        recipe = named[1]
    if command == "nunatak decode":
        command, recipe = "decode.py", "librispeech"
    own, _, for_training = rest.partition(" -- ")
    unknown = set(re.findall(FLAG, own)) - flags_of(command, recipe)
    if for_training:
        unknown |= set(re.findall(FLAG, for_training)) - flags_of("train.py", recipe)
    return unknown - DECLARED_IN_A_GUIDE


def test_a_wrong_flag_is_found():
    line = "./run.sh --lr 1 --work-dir W -- --lr 1 --stop-stage 2"
    assert unknown_flags(line, "librispeech") == {"--lr", "--stop-stage"}


def test_the_flags_exist():
    """One test for all pages, so that each command's help is read only once."""
    wrong = {}
    for page in PAGES:
        recipe = page.parts[-3] if page.is_relative_to(ROOT / "egs") else "librispeech"
        for line in command_lines(page):
            if unknown := unknown_flags(line, recipe):
                wrong[f"{page.relative_to(ROOT)}: {line}"] = unknown
    assert wrong == {}
