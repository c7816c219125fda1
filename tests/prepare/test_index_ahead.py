"""Stages 1 and 2 leave all that training needs to start."""

import pytest

from helpers import RECIPE, run, train_here


@pytest.mark.slow
def test_training_adds_nothing_to_the_index(corpus, tmp_path):
    run(RECIPE / "prepare.sh", "--work-dir", tmp_path, "--corpus-dir", corpus, "--lm", "none")
    before = {*(tmp_path / "data/fbank/.index").glob("[!.]*")}
    assert any(".tokens-" in path.name for path in before)
    assert train_here(tmp_path, "--max-steps", 1) == 0
    assert {*(tmp_path / "data/fbank/.index").glob("[!.]*")} == before
