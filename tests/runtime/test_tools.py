import re
import sys

from helpers import ROOT, run


def test_seeded_random_kills_all_resume_to_the_same_bits(work):
    flags = ["--work-dir", work, "--kills", 3, "--steps", 12, "--seed", 5]
    assert "3 of 3 bit-identical" in run(sys.executable, ROOT / "tools/chaos.py", *flags)


def test_plan_stays_balanced_on_many_ranks(prepared):
    cuts = prepared / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"
    output = run(sys.executable, ROOT / "tools/simulate_plan.py", "--cuts", cuts, "--hours", 200)
    rows = re.findall(r"^\| (\d+) \| \[\d+\] \| ([\d.]+)%", output, re.M)
    assert [ranks for ranks, _ in rows] == ["8", "64", "512"]
    assert all(float(excess) < 15 for _, excess in rows)
