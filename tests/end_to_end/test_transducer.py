"""Training, resuming, decoding, fine-tuning and exporting transducers, as a user does."""

import shutil
import signal

import numpy as np
import pytest
from peers.sherpa import open_sherpa, sherpa_texts

import nunatak
from forked import Ranks
from helpers import ROOT, decode_here, last_checkpoint, run, same_weights, train_here
from nunatak.audio.io import read_audio
from nunatak.files import read_records
from nunatak.runtime.checkpoints.file import load_checkpoint
from support import faults

SIZES = ["--decoder-dim", 32, "--joiner-dim", 32]
TRANSDUCER = ["--use-transducer", "true", *SIZES]
CAUSAL = ["--causal", "true", "--downsampling-factor", 2, "--encoder-dim", 16, "--num-heads", 2]
CAUSAL += ["--encoder-unmasked-dim", 16]


@pytest.fixture(scope="module")
def learned(build_once, trained):
    """A transducer beside CTC, put on the encoder that has learned the tests' eight words."""

    def build(folder):
        shutil.copytree(trained / "data", folder / "data")
        flags = [
            "--config",
            ROOT / "tests/conf/learns.yaml",
            "--num-epochs",
            8,
            "--use-ctc",
            "true",
        ]
        flags += ["--init-from", trained / "exp/best-valid-loss.pt", "--att-rate", 0, "--lr", 0.01]
        flags += ["--transducer-warmup-steps", 20, "--tensorboard", "false"]
        flags += ["--rnnt-type", "modified"]
        assert train_here(folder, *flags, *TRANSDUCER) == 0

    return build_once("learned-transducer", build)


@pytest.mark.slow
def test_every_search_of_both_heads_recognises_the_words(learned, tmp_path):
    work = shutil.copytree(learned, tmp_path / "work")
    (tmp_path / "hotwords.txt").write_text("YELLOW CHICKEN\n")
    beam = [
        "--method",
        "modified_beam_search",
        "--nbest",
        3,
        "--hotwords",
        tmp_path / "hotwords.txt",
    ]
    for flags in (
        [],
        ["--blank-penalty", 1],
        [*beam, "--tune-duration", 10],
        ["--method", "1best"],
    ):
        assert decode_here(work, "--test-sets", "test-clean", "--num-workers", 0, *flags) == 0
    tuned, given, fused, _ = results = read_records(work / "exp/results.jsonl")
    assert [each["method"] for each in results] == [*["greedy_search"] * 2, beam[1], "1best"]
    assert max(each["error_rate"] for each in results) < 30
    assert "blank_penalty" in tuned and tuned["tuned_on"] and "tuned_on" not in given
    assert {"lm", "lm_scale", "length_bonus", "blank_penalty"} <= fused.keys()
    assert max(len(row["hypotheses"]) for row in read_records(work / "exp" / fused["nbest"])) == 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["greedy_search", "modified_beam_search"])
def test_a_long_recording_keeps_its_words_and_their_times(learned, trained, method):
    recognizer = nunatak.Recognizer(learned / "exp/best-valid-error.pt", method=method, window=4)
    clips = [read_audio(path, 16000) for path in sorted(trained.glob("*/test-clean/**/*.flac"))]
    alone = sum(len(each.words) for each in recognizer.transcribe_all(clips, 16000))
    joined = recognizer.transcribe(np.concatenate(clips), 16000)
    starts = [word.start for word in joined.words]
    assert joined.text.split() == [word.text for word in joined.words] and starts == sorted(starts)
    assert len(starts) == pytest.approx(alone, rel=0.25) and starts[-1] > joined.duration - 2


@pytest.mark.slow
def test_a_streaming_transducer_resumes_bit_for_bit_on_two_ranks(work):
    flags = [*TRANSDUCER, *CAUSAL, "--cr-ctc", "true", "--max-steps", 6, "--save-every-n", 2]
    Ranks(work, *flags, "--exp-dir", work / "unbroken").succeed()
    dying = {rank: faults.signal_at_step(4, signal.SIGKILL) for rank in range(2)}
    assert set(Ranks(work, *flags, faults=dying).wait()) == {-9}
    assert "Resuming from" in Ranks(work, *flags).succeed()
    assert same_weights(work / "exp", work / "unbroken")
    assert "--use-transducer False (was True)" in train_here(work, *CAUSAL, "--max-steps", 8)


@pytest.mark.slow
def test_one_line_trains_decodes_and_exports_for_live_audio(work, corpus):
    stages = ["--stage", 3, "--stop-stage", 5, "--config", ROOT / "tests/conf/micro.yaml"]
    training = [*TRANSDUCER, *CAUSAL, "--max-steps", 2]
    output = run(ROOT / "run.sh", "--work-dir", work, *stages, "--chunk-size", 16, "--", *training)
    assert "chunk-size 16, left-context-frames 256, latency 450 ms" in output
    assert "OnlineRecognizer.from_transducer" in output
    result = read_records(work / "exp/results.jsonl")[-1]
    assert (result["method"], result["chunk_size"], result["latency_ms"]) == (
        "greedy_search",
        16,
        450,
    )
    longest = nunatak.Recognizer(work / "exp/best-valid-error.pt", chunk_size=8192)
    assert longest._model.latency_ms == 8192 * 20 + 130  # Only a live chunk has a limit.
    clip = read_audio(next(corpus.glob("test-clean/**/*.flac")), 16000)
    theirs = open_sherpa(work / "exp/export", "encoder", is_live=True, int8=False)
    ours = nunatak.Recognizer(work / "exp/best-valid-error.pt").stream().accept(clip).text
    assert sherpa_texts(theirs, [clip], 16000)[0].startswith(ours)


def test_fine_tuning_keeps_a_transducer_unless_told_otherwise(causal_checkpoint, work):
    start = ["--init-from", causal_checkpoint, "--max-steps", 1, "--lr", 1e-4]
    assert train_here(work, *start, "--use-ctc", "false") == 0
    before, after = (
        load_checkpoint(causal_checkpoint)["model"],
        last_checkpoint(work / "exp")["model"],
    )
    assert len(after["transducer.output.bias"]) == 31 and "output.bias" not in after
    name = "transducer.project_frames.weight"
    assert 0 < (before[name] - after[name]).abs().max() < 1e-3
    assert train_here(work, *start, "--use-transducer", "false", "--exp-dir", work / "ctc") == 0
    assert name not in last_checkpoint(work / "ctc")["model"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prune-range 3", "--prune-range applies only with --use-transducer true"),
        ("--joiner-dim 8", "--joiner-dim applies only with --use-transducer true"),
        ("--ctc-loss-scale 0.3", "--ctc-loss-scale applies only with --use-transducer true"),
        (
            "--use-transducer true --ctc-loss-scale 0.3",
            "has no effect with a model that lacks",
        ),
        ("--use-transducer true --use-ctc false --cr-ctc true", "CR-CTC needs the CTC output"),
        ("--use-transducer true --decoder-dim 10", "must be a multiple of 4"),
        ("--use-transducer true --lm-scale 0.6 --am-scale 0.4", "add up to less than 1"),
        ("--use-transducer true --model nunatak:CtcModel", "takes no transducer"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, flags, message):
    assert message in train_here(tmp_path, *flags.split())


def test_a_ctc_model_names_the_searches_that_it_has(trained):
    assert "Train with --use-transducer true" in decode_here(trained, "--method", "greedy_search")
    assert "no scale to tune" in decode_here(trained, "--tune-duration", 10)
