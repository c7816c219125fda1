"""Each link between the project's pages leads to a file, and to a heading in it."""

import re

import pytest

from helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("egs/*/*/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The names that GitHub gives to the headings of a page."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_pages_that_code_names_exist():
    patterns = ("shared/**/*.py", "egs/*/*/*.py", "egs/*/*/*.sh", "shared/conf/*.yaml", "*.txt")
    sources = [path.read_text() for pattern in patterns for path in ROOT.glob(pattern)]
    named = {page for text in sources for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and {page for page in named if not (ROOT / page).is_file()} == set()
