"""Every command takes its GPU branches, and gives what it gives on the CPU."""

import csv
import importlib
import re

import numpy as np
import pytest
import torch

import nunatak
from helpers import MICRO, ROOT, decode_here, run
from nunatak.audio.io import read_audio
from support.tts_helpers import make_tts_task, save_task

DIGITS = "FOUR ZERO THREE SEVEN"


def command(name, *flags):
    """Run `nunatak NAME` in this process, and return whether it took memory on the GPU."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert importlib.import_module(f"nunatak.cli.{name}").main([*map(str, flags)]) == 0
    return torch.cuda.max_memory_allocated() > before


@pytest.mark.slow
def test_run_sh_trains_from_graphs_decodes_and_exports(work):
    flags = ["--work-dir", work, "--config", MICRO, "--stage", 3, "--stop-stage", 5]
    flags += ["--", "--max-duration", "auto", "--max-steps", 4, "--num-workers", 1]
    output = run(ROOT / "run.sh", *flags, "--device-features", "true")
    assert "Training with the ctc kernel, --cuda-graphs, --overlap-copies" in output
    assert "Captured graphs" in output and "Training without" not in output
    assert re.search(r"test-clean.*WER|WER.*test-clean", output), output
    assert list(work.glob("exp/**/*.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    ["ctc-decoding", "ctc-beam-search", "1best", "attention-decoder", "head-greedy-search"],
)
def test_each_search_of_a_ctc_model_decodes_as_on_the_cpu(trained_copy, method):
    texts = []
    for device in ("cuda", "cpu"):
        flags = ["--method", method, "--device", device, "--precision", "fp32"]
        flags += [] if method in ("ctc-decoding", "head-greedy-search") else ["--lm-scale", 0.3]
        flags += {"ctc-beam-search": ["--length-bonus", 1]}.get(method, [])
        assert decode_here(trained_copy, *flags) == 0
        newest = max(trained_copy.glob("exp/**/recogs-test*"), key=lambda p: p.stat().st_mtime_ns)
        texts.append(newest.read_text())
    assert texts[0] == texts[1] and "APPLE" in texts[0]
    assert torch.cuda.max_memory_allocated()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["ctc-decoding", "ctc-beam-search", "greedy_search", "modified_beam_search"]
)
def test_files_and_streams_are_transcribed(causal_checkpoint, real_data, capsys, method):
    path = real_data / "zipformer/wavs/digits-02.flac"
    assert command("transcribe", "--checkpoint", causal_checkpoint, "--method", method, path)
    assert "TWO ONE SIX" in capsys.readouterr().out
    if method != "ctc-beam-search":  # That one cannot follow a stream.
        stream = nunatak.Recognizer(causal_checkpoint, method=method).stream()
        for packet in np.array_split(read_audio(path, 16000), 4):
            stream.accept(packet)
        assert stream.finish().text == "TWO ONE SIX"


def test_greedy_search_waits_for_the_gpu_far_less_than_once_a_frame(causal_checkpoint, real_data):
    tool = importlib.import_module("benchmarks.operators")
    search = nunatak.Recognizer(causal_checkpoint, method="greedy_search")._search
    model, paths = search.model, sorted(real_data.glob("zipformer/wavs/*.flac"))[:4]
    outputs = model.encode(model.batch([read_audio(path, 16000) for path in paths]), search.reads)
    counts, frames = tool.Counts(lambda: search(outputs)), int(outputs.lengths.max())
    assert 0 < counts.syncs < frames / 5 and frames < counts.operators < 8 * frames


def test_align(causal_checkpoint, real_data, tmp_path):
    (text := tmp_path / "digits.txt").write_text(DIGITS)
    flags = ["--checkpoint", causal_checkpoint, "--text", text, "--output-dir", tmp_path / "out"]
    assert command("align", *flags, "--audio", real_data / "zipformer/wavs/digits-03.flac")
    with (tmp_path / "out/segments.csv").open(newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == [DIGITS]


def test_audit(trained_copy):
    assert command("audit", "--work-dir", trained_copy)
    assert list(trained_copy.glob("**/audit*"))


def test_synthesize(tmp_path):
    task = make_tts_task()
    torch.nn.init.constant_(task.model.to_gate.bias, 9)  # It stops by itself.
    flags = ["--checkpoint", save_task(task, tmp_path / "model.pt"), "--text", "a fox"]
    assert command("synthesize", *flags, "--output", tmp_path / "fox.wav")
    assert len(read_audio(tmp_path / "fox.wav", 16000))
