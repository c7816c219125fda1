"""decode.py on several ranks."""

import gzip

import pytest

from helpers import RECIPE, TORCHRUN, decode_command, decode_here, free_port, run
from nunatak.files import read_records

pytestmark = pytest.mark.slow

FLAGS = ["--epoch", 3, "--method", "ctc-beam-search", "--lm-scale", 0.5]
TIMEOUT = 10
# Rank 1 sees an empty exp/, and its first search takes longer than --dist-timeout.
SLOW_AND_APART = f"""
import os, sys, time
from pathlib import Path
from nunatak import decode_main
from nunatak.recipe.find import load_datamodule
from nunatak.decoding.ctc.searches import PrefixBeam

if os.environ["RANK"] == "1":
    sys.argv += ["--exp-dir", str(Path(__file__).with_name("other-disk"))]
    search, pauses = PrefixBeam.search, [{TIMEOUT + 5}]
    PrefixBeam.search = lambda *a: time.sleep(pauses.pop() if pauses else 0) or search(*a)
decode_main(load_datamodule(Path({str(RECIPE)!r})))
"""


def last_results(work):
    results = read_records(work / "exp/results.jsonl")[-2:]
    return [(r["recogs"], (work / "exp" / r["recogs"]).read_text("utf-8")) for r in results]


def test_more_ranks_than_utterances(trained_copy):
    manifest = trained_copy / "data/fbank/librispeech_cuts_test-clean.jsonl.gz"
    manifest.write_bytes(gzip.compress(gzip.decompress(manifest.read_bytes()).splitlines()[0]))
    assert decode_here(trained_copy, *FLAGS) == 0
    expected = last_results(trained_copy)
    output = run(*decode_command(trained_copy, *FLAGS, "--world-size", 2))
    assert output.count("test-clean: WER") == 1
    assert len(read_records(trained_copy / "exp/results.jsonl")) == 6
    assert last_results(trained_copy) == expected


def test_torchrun_with_a_slow_rank_on_another_disk(trained_copy, tmp_path):
    assert decode_here(trained_copy, *FLAGS) == 0
    expected = last_results(trained_copy)
    (tmp_path / "decode.py").write_text(SLOW_AND_APART)
    launcher = [*TORCHRUN, "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    flags = ["--work-dir", trained_copy, *FLAGS, "--dist-timeout", TIMEOUT]
    run(*launcher, "--master-port", free_port(), tmp_path / "decode.py", *flags)
    assert read_records(trained_copy / "exp/results.jsonl")[-1]["tuning_seconds"] > TIMEOUT
    # The names may differ, as this process has imported other tests' code.
    assert [text for _, text in last_results(trained_copy)] == [text for _, text in expected]
    assert not (tmp_path / "other-disk").exists()
