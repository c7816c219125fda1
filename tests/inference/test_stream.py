"""Live streams against the mask that simulates them, and against icefall's texts."""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import soundfile
import torch
from torch.nn.functional import pad

import nunatak
from helpers import NUNATAK, environment, refused, run
from nunatak.audio.fbank import SILENCE
from nunatak.audio.io import read_audio
from nunatak.audio.pipe import StandardInput
from nunatak.cli.transcribe import main
from nunatak.decoding.hypothesis import TimedToken
from nunatak.decoding.search import Progress
from nunatak.decoding.timing.words import words_of_timed
from nunatak.errors import UserError
from nunatak.inference.transcribe.live_text import LiveText
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from support.small_models import CAUSAL_ZIPFORMER, ZIPFORMER, make_asr_task

CHUNKS = {"chunk_size": 16, "left_context_frames": 64}
METHODS = ["ctc-decoding", "greedy_search", "modified_beam_search"]


@pytest.fixture(scope="module")
def clips(real_data):
    paths = sorted(real_data.glob("zipformer/wavs/*.flac"))
    return {path.stem: soundfile.read(path, dtype="float32")[0] for path in paths}


def in_packets(recognizer, samples, size, rate=16000, **options):
    """The transcript, and every result on the way."""
    stream = recognizer.stream(rate, **options)
    partials = [stream.accept(samples[i : i + size]) for i in range(0, len(samples), size)]
    return stream.finish(), partials


def spans(result):
    return [(word.text, word.start, word.end) for word in result.words]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_the_encoders_steps_equal_the_mask(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    options = {"model": "sc_ctc" if seed % 2 else "ctc", "cnn_module_kernel": (15, 5, 1)}
    options["tail_frames"] = seed % 3 * 5
    model = make_asr_task([CharTokenizer.train(["ab"])], **CAUSAL_ZIPFORMER | options).model.eval()
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    limits = int(rng.choice([4, 8, 16])), int(rng.choice([0, 10, 32]))
    chunks = model.encoder.live_chunks(*limits)
    model.encoder.limit_context(*limits)
    for frames in (1, 9, *rng.integers(10, 50, 2), *rng.integers(50, 250, 2)):
        features = torch.randn(1, frames, 80)
        wanted = model(features, torch.tensor([frames])).log_probs[0]
        features, frames = (
            pad(features, (0, 0, 0, chunks.tail), value=SILENCE),
            frames + chunks.tail,
        )
        padded = pad(features, (0, 0, 0, 200), value=7)
        state, start, found = model.encoder.initial_state(chunks), 0, wanted[:0]
        while len(found) < len(wanted):
            shift = int(rng.integers(1, 4)) * chunks.shift
            step = padded[:, start : start + shift + chunks.lookahead]
            length = torch.tensor([min(step.size(1), frames - start)])
            outputs, state = model.forward_chunks(step, length, state, chunks)
            found, start = torch.cat([found, outputs["log_probs"][0]]), start + shift
        torch.testing.assert_close(found[: len(wanted)], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("head", "method"), [("ctc", METHODS[0]), ("transducer", METHODS[1])])
def test_live_texts_are_icefalls(causal_checkpoint, real_data, clips, head, method):
    texts = json.loads((real_data / "zipformer/exp-causal/texts.json").read_text())
    recognizer = nunatak.Recognizer(causal_checkpoint, method=method, **CHUNKS)
    for name, samples in clips.items():
        wanted = texts[name][f"chunk-16-left-64/{head}"]
        assert in_packets(recognizer, samples, 1000)[0].text == wanted


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_any_packets_at_any_rate_give_the_simulated_words(causal_checkpoint, real_data, method):
    recognizer = nunatak.Recognizer(causal_checkpoint, method=method, **CHUNKS)
    for rate, sizes in ((16000, (7, 5120, 10**6)), (44100, (441,))):
        samples = read_audio(real_data / "zipformer/wavs/digits-05.flac", rate)
        wanted = recognizer.transcribe(samples, rate)
        for size in sizes:
            found, partials = in_packets(recognizer, samples, size, rate)
            assert (spans(found), found.duration) == (spans(wanted), wanted.duration)
            texts = [*(partial.text for partial in partials), found.text]
            assert (
                all(map(str.startswith, texts[1:], texts))
                and texts[-2]
                and found.text == wanted.text
            )
            for ours, theirs in zip(found.words, wanted.words, strict=True):
                assert ours.confidence == pytest.approx(theirs.confidence, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_sixty_digits_live_as_a_file_and_under_the_mask(causal_checkpoint, real_data, method):
    rng, paths = np.random.default_rng(0), sorted(real_data.glob("fsdd/recordings/*_0.wav"))
    parts = [(read_audio(path, 8000), np.zeros(1600)) for path in rng.permutation(paths)[:60]]
    samples = np.concatenate([part for pair in parts for part in pair])
    recognizer = nunatak.Recognizer(causal_checkpoint, method=method, **CHUNKS)
    masked = nunatak.Recognizer(causal_checkpoint, method=method, window=100, **CHUNKS)
    wanted = masked.transcribe(samples, 8000)
    assert len(parts) == 60 and wanted.duration > 30 and len(wanted.words) > 20
    for found in (
        in_packets(recognizer, samples, 800, 8000)[0],
        recognizer.transcribe(samples, 8000),
    ):
        assert (found.text, spans(found)) == (wanted.text, spans(wanted))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_streams_share_steps_and_a_bad_packet_harms_none(causal_checkpoint, clips, method):
    recognizer, rng = (
        nunatak.Recognizer(causal_checkpoint, method=method, **CHUNKS),
        np.random.default_rng(0),
    )
    wanted = [spans(each) for each in recognizer.transcribe_all(clips.values(), 16000)]
    rows = []
    front_end = recognizer._model.task.model.encoder.subsampling
    front_end.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    streams, left = [recognizer.stream(16000) for _ in clips], list(clips.values())
    while any(map(len, left)):
        for number, stream in enumerate(streams):
            packet, left[number] = np.split(left[number], [rng.integers(12000)])
            stream.feed(packet)
        with pytest.raises(UserError, match="NaN"):
            streams[3].feed(np.array([0.1, np.nan]))
        assert len(recognizer.step(streams)) == len(streams)
    assert [spans(stream.finish()) for stream in streams] == wanted and max(rows) > 5


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_pauses_end_utterances_and_state_stays_bounded(causal_checkpoint, clips, method):
    recognizer = nunatak.Recognizer(causal_checkpoint, method=method, **CHUNKS)
    turn = np.concatenate([clips["digits-01"], np.zeros(48000, np.float32)])
    stream, endpoints, sizes = recognizer.stream(16000), 0, []
    for _ in range(6):
        partials = [stream.accept(packet) for packet in np.array_split(turn, 9)]
        endpoints += sum(partial.is_endpoint for partial in partials)
        held = stream._features, stream._caches, stream._search_state, stream._text._open
        sizes.append(len(pickle.dumps(held)))
    utterances = partials[-1].utterances
    assert endpoints == len(utterances) >= 2 and not partials[-1].current
    assert " ".join(each.text for each in utterances) == partials[-1].text
    if method == "ctc-decoding":  # This transducer never heard a pause, and drops words after one.
        assert [int(each.start * 16000 // len(turn)) for each in utterances] == [*range(6)]
    assert max(sizes) < min(sizes) + 40_000  # A chunk and its lookahead have 29 kB of samples.
    assert recognizer.stream(16000).accept(np.tile(turn, 6)).utterances == utterances


@pytest.mark.parametrize("kind", ["letters", "pieces", "chinese"])
def test_text_that_is_built_in_steps_equals_the_whole(kind):
    rng = np.random.default_rng(0)
    words = ["天气", "好", "น้ำ", "AB"] if kind == "chinese" else ["AB", "BAA", "C" * 40]
    text = " ".join(rng.choice(words, 300))
    tokenizer = CharTokenizer.train([text])
    if kind == "pieces":
        tokenizer = SentencePieceTokenizer.train([text], 12)
    timed = [TimedToken(token, n, n + 1, 0.5) for n, token in enumerate(tokenizer.encode(text))]
    live, whole = LiveText(tokenizer, 1, 5), tokenizer.decode(each.token for each in timed)
    for each in timed:
        live.update(Progress([each], (), each.end))
        assert whole.startswith(live.partial(0).text) and len(live._open) < 100
    transcript = live.transcript([()], len(timed), 0)
    assert transcript.text == whole
    assert spans(transcript) == [(w.text, w.start, w.end) for w in words_of_timed(timed, tokenizer)]


@pytest.mark.parametrize("tail_frames", [1, 16, 50])
def test_finish_adds_the_models_tail_of_silence(causal_checkpoint, clips, tmp_path, tail_frames):
    state = load_checkpoint(causal_checkpoint)
    state["encoder"]["config"]["tail_frames"] = tail_frames
    save_checkpoint(tmp_path / "tail.pt", state)
    recognizer = nunatak.Recognizer(tmp_path / "tail.pt", method="ctc-decoding", **CHUNKS)
    for length in (20, 3000, 5120, 7777, 12000):
        samples = clips["digits-02"][:length]
        wanted, found = (
            recognizer.transcribe(samples, 16000),
            in_packets(recognizer, samples, 999)[0],
        )
        assert spans(found) == spans(wanted)
        assert all(word.start < word.end <= found.duration for word in found.words)
        confidences = ([word.confidence for word in each.words] for each in (found, wanted))
        assert next(confidences) == pytest.approx(next(confidences), abs=1e-3)
    assert found.words


def test_a_stream_without_options_or_audio(causal_checkpoint, clips):
    recognizer = nunatak.Recognizer(causal_checkpoint)
    assert recognizer.stream().finish() == nunatak.Transcript(None)
    assert in_packets(recognizer, np.zeros(3), 1)[0].text == ""
    assert in_packets(recognizer, clips["digits-01"], 1600)[0].text == "NINE ZERO"


def test_refusals(causal_checkpoint, tmp_path):
    task = make_asr_task([CharTokenizer.train(["ab"])], **ZIPFORMER)
    save_checkpoint(tmp_path / "whole.pt", {**task.description(), "model": task.model.state_dict()})
    with pytest.raises(UserError, match="is not causal"):
        nunatak.Recognizer(tmp_path / "whole.pt").stream()
    for options, message in [
        ({"chunk_size": -1}, "cannot use --chunk-size -1"),
        ({"chunk_size": 16, "left_context_frames": -1}, "Give each a limit"),
        ({"method": "ctc-beam-search"}, "cannot stream"),
    ]:
        with pytest.raises(UserError, match=message):
            nunatak.Recognizer(causal_checkpoint, **options).stream()
    with pytest.raises(UserError, match=r"--chunk-size is '16,32'\. Use a whole number"):
        nunatak.Recognizer(causal_checkpoint, chunk_size=(16, 32))
    recognizer = nunatak.Recognizer(causal_checkpoint, **CHUNKS)
    with pytest.raises(UserError, match="needs its rate in Hz"):
        recognizer.stream(16)
    stream = recognizer.stream()
    with pytest.raises(UserError, match="its own stream"):
        nunatak.Recognizer(causal_checkpoint).step([stream])
    assert stream.finish() is stream.finish()
    with pytest.raises(UserError, match="is finished"):
        stream.accept(np.zeros(100))


def live_command(checkpoint, *flags):
    chunks = ["--method", "ctc-decoding", "--left-context-frames", "64", "--chunk-size", "16"]
    return [*NUNATAK, "transcribe", "--checkpoint", checkpoint, *chunks, *flags, "-"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wav", "raw"])
def test_the_command_prints_while_its_input_is_open(causal_checkpoint, clips, tmp_path, form):
    pcm = (np.concatenate([clips["digits-01"], np.zeros(24000)]) * 32768).astype("<i2")
    soundfile.write(tmp_path / "empty.wav", pcm[:0], 16000)  # A recorder's header has no length.
    header = (tmp_path / "empty.wav").read_bytes() if form == "wav" else b""
    command = live_command(causal_checkpoint, *["--sample-rate", "16000"] * (form == "raw"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        process.stdin.write(header + pcm.tobytes())
        assert process.stdout.readline() == b"NINE ZERO\n"
        process.stdin.write(pcm[: len(clips["digits-01"])].tobytes())
        begun = process.stdout.read(1)
        if form == "raw":  # Ctrl-C reaches the recorder too, which then closes the pipe.
            process.send_signal(signal.SIGINT)
        rest = process.communicate()[0]
    assert process.returncode == 0 and (begun + rest).startswith(b"NINE") and rest.endswith(b"\n")


def test_the_command_takes_a_file_and_names_bad_input(causal_checkpoint, real_data):
    with (real_data / "zipformer/wavs/digits-02.flac").open("rb") as audio:
        record = json.loads(run(*live_command(causal_checkpoint, "--format", "jsonl"), stdin=audio))
    assert [word["text"] for word in record["words"]] == ["TWO", "ONE", "SIX"]
    with (real_data / "zipformer/README.md").open("rb") as text:
        assert "--sample-rate" in refused(*live_command(causal_checkpoint), stdin=text)


def encoded(samples, form="WAV"):
    soundfile.write(file := io.BytesIO(), samples, 16000, format=form)
    return file.getvalue()


@pytest.fixture
def piped(causal_checkpoint, monkeypatch, capfd):
    """Run the command on a pipe. With `stop`, the pipe stays open, and that signal ends it."""

    def run_on(data, *flags, stop=None):
        reader, writer = os.pipe()
        fetch, left = StandardInput._fetch, [len(data)]

        def fetch_or_stop(source):
            if stop and not left[0] and not source.stopped_by:
                threading.Timer(0.01, os.kill, [os.getpid(), stop]).start()
            left[0] -= len(more := fetch(source))
            return more

        def feed():
            with open(writer, "wb", closefd=not stop) as file:
                file.write(data)

        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup the command would ignore it.
        threading.Thread(target=feed, daemon=True).start()
        with open(reader) as stdin, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(StandardInput, "_fetch", fetch_or_stop)
            try:
                status = main(
                    list(map(str, live_command(causal_checkpoint, *flags)[len(NUNATAK) + 1 :]))
                )
            except UserError as error:
                status = str(error)
        if stop:
            os.close(writer)
        return status, capfd.readouterr().out

    return run_on


@pytest.mark.parametrize(
    ("form", "stop"), [("srt", signal.SIGTERM), ("jsonl", signal.SIGINT), ("text", signal.SIGHUP)]
)
def test_a_signal_on_a_stalled_pipe_writes_all_that_was_heard(piped, clips, form, stop):
    status, text = piped(encoded(clips["digits-02"]), "--format", form, stop=stop)
    assert status == 0 and "TWO ONE SIX" in text


def test_a_signal_before_any_audio_ends_cleanly(piped):
    assert piped(b"", "--format", "jsonl", stop=signal.SIGINT) == (0, "")


@pytest.mark.parametrize("fault", ["cut", "damaged"])
def test_a_broken_stream_writes_all_that_was_heard_and_fails(piped, clips, fault):
    hiss = np.random.default_rng(0).normal(0, 3e-4, 32000)
    data = encoded(np.concatenate([clips["digits-02"], hiss, clips["digits-01"]]), "FLAC")
    at = len(encoded(np.concatenate([clips["digits-02"], hiss[:16000]]), "FLAC")) + 500
    data = data[:at] + (bytes(300) + data[at + 300 :]) * (fault == "damaged")
    status, text = piped(data, "--format", "ctm")
    rows = [line.split() for line in text.splitlines()]
    assert "cut short or damaged at" in status
    assert [row[4] for row in rows] == ["TWO", "ONE", "SIX", *["NINE", "ZERO"] * (fault != "cut")]
    assert fault == "cut" or float(rows[3][2]) > len(clips["digits-02"]) / 16000 + 2


@pytest.mark.parametrize("form", ["WAV", "FLAC", "MP3"])
def test_a_header_wins_over_the_sample_rate(piped, clips, form):
    assert piped(encoded(clips["digits-02"], form), "--sample-rate", 8000) == (0, "TWO ONE SIX\n")


def test_samples_that_begin_like_a_header_are_samples(piped, clips):
    data = b"\xff\xfb" + (clips["digits-02"] * 32768).astype("<i2").tobytes()
    assert piped(data, "--sample-rate", 16000) == (0, "TWO ONE SIX\n")


@pytest.fixture(scope="module")
def call(clips):
    """Two speakers at once, as (samples, channels)."""
    sides = clips["digits-02"], clips["digits-03"]
    return np.stack([np.pad(x, (0, max(map(len, sides)) - len(x))) for x in sides], axis=1)


SIDES = ["TWO ONE SIX", "FOUR ZERO THREE SEVEN"]


def test_the_channels_of_a_call_are_transcribed_apart(causal_checkpoint, call, clips, tmp_path):
    soundfile.write(path := tmp_path / "call.wav", call, 16000)
    recognizer = nunatak.Recognizer(causal_checkpoint, method="ctc-decoding", **CHUNKS)
    both, mono = recognizer.transcribe_all([path, clips["digits-02"]], 16000)
    assert (both.text.split("\n"), mono.text) == (SIDES, SIDES[0])
    assert both.to_text() == f"{path}#0\t{SIDES[0]}\n{path}#1\t{SIDES[1]}\n"
    records = map(json.loads, both.to_jsonl().splitlines())
    assert [(record["channel"], record["text"]) for record in records] == [*enumerate(SIDES)]
    assert [line.split()[1] for line in both.to_ctm("call").splitlines()] == [*"1112222"]
    assert f"[Channel 1]\n{SIDES[1]}\n" in both.to_srt() and "channel" not in mono.to_jsonl()
    with pytest.raises(UserError, match="hold different speech"):
        recognizer.stream().accept(call)

    right = nunatak.Recognizer(causal_checkpoint, method="ctc-decoding", channel=1, **CHUNKS)
    assert right.transcribe(path).to_text() == f"{path}\t{SIDES[1]}\n"
    assert in_packets(right, call, 4000)[0].text == SIDES[1]
    with pytest.raises(UserError, match="is mono, so --channel 1 is wrong"):
        right.transcribe(clips["digits-02"], 16000)


def test_the_channels_of_a_piped_call_are_transcribed_apart(piped, call):
    data = encoded(call)
    assert sorted(piped(data)[1].splitlines()) == [f"#0\t{SIDES[0]}", f"#1\t{SIDES[1]}"]
    records = piped(data, "--format", "jsonl")[1].splitlines()
    assert [json.loads(record)["text"] for record in records] == SIDES
    assert piped(data, "--channel", 1) == (0, f"{SIDES[1]}\n")
    assert piped(encoded(call[:, :1] * [1, -1])) == (0, f"{SIDES[0]}\n")
