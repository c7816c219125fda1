"""Every flag in the docs' shell blocks is listed in the help of the command that it is given to."""

import functools
import re

from helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "RESULTS.md", *ROOT.glob("egs/*/*/README.md")]
PAGES += [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.md")]
# The new-* pages add flags of their own, and other tests run them as written.
PAGES = [page for page in PAGES if not page.name.startswith("new-")]
RECIPES_OWN = {"--tdnn-dim", "--metric"}  # The generated pages are of the LibriSpeech scripts.
FLAG = r"(?<![\w-])--[a-z][\w-]*"
COMMAND = r"(run\.sh|prepare\.sh|train\.py|decode\.py|synthesize\.py|nunatak [a-z-]+)(?= )(.*)"


@functools.cache
def flags_of(command, recipe):
    """A command's flags, from the generated pages, which test_flag_reference.py keeps current."""
    prepare = f"prepare-{recipe}"
    names = {
        "run.sh": ["run", prepare, "decode"],
        "prepare.sh": [prepare],
        "nunatak decode": ["decode"],
        "train.py": ["train-tts"] if recipe == "ljspeech" else ["train", "train-zipformer"],
    }.get(command, [command.removesuffix(".py").replace(" ", "-")])
    pages = [(ROOT / f"docs/reference/flags/{name}.md").read_text() for name in names]
    return set(re.findall(rf"^ +({FLAG})", "".join(pages), re.MULTILINE))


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
    own, _, for_training = rest.partition(" -- ")
    unknown = set(re.findall(FLAG, own)) - flags_of(command, recipe)
    if for_training:
        unknown |= set(re.findall(FLAG, for_training)) - flags_of("train.py", recipe)
    return unknown - RECIPES_OWN


def test_a_wrong_flag_is_found():
    line = "./run.sh --lr 1 --work-dir W -- --lr 1 --stop-stage 2"
    assert unknown_flags(line, "librispeech") == {"--lr", "--stop-stage"}


def test_the_flags_exist():
    wrong = {}
    for page in PAGES:
        recipe = page.parts[-3] if page.is_relative_to(ROOT / "egs") else "librispeech"
        for line in command_lines(page):
            if unknown := unknown_flags(line, recipe):
                wrong[f"{page.relative_to(ROOT)}: {line}"] = unknown
    assert wrong == {}
