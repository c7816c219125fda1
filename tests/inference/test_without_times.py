"""A model with only an attention decoder, whose search has no word times and no seams."""

import json

import numpy as np
import pytest

import nunatak
from helpers import WORDS
from nunatak.audio.io import read_audio
from nunatak.audio.windows import Windowing, array_sound
from nunatak.cli import transcribe
from nunatak.inference.transcribe.long_audio import cut_at_pauses
from support.altered_models import save_attention_only_model


@pytest.fixture(scope="module")
def checkpoint(trained, tmp_path_factory):
    return save_attention_only_model(trained, tmp_path_factory.mktemp("attention") / "model.pt")


@pytest.fixture(scope="module")
def clips(corpus):
    return sorted(corpus.rglob("*.flac"))[:4]


def test_the_text_is_the_same_alone_and_in_a_batch(checkpoint, clips):
    recognizer = nunatak.Recognizer(checkpoint)
    texts = [each.text for each in recognizer.transcribe_all(clips)]
    assert texts == [recognizer.transcribe(clip).text for clip in clips]
    assert len(set(texts)) > 1 and set(" ".join(texts).split()) & set(WORDS)


def test_a_long_recording_is_decoded_piece_by_piece(checkpoint, clips):
    audio = np.concatenate([read_audio(clip, 16000) for clip in clips])
    windows = array_sound(audio, 16000).windows(Windowing(16000, 3, 2))
    pieces = [window.samples for window in cut_at_pauses(windows, 2)]
    texts = [each.text for each in nunatak.Recognizer(checkpoint).transcribe_all(pieces, 16000)]
    whole = nunatak.Recognizer(checkpoint, window=3, overlap=1).transcribe(audio, 16000)
    assert len(pieces) > 2 and whole.text == " ".join(filter(None, texts))
    assert whole.duration == pytest.approx(len(audio) / 16000, abs=1e-3)


@pytest.mark.parametrize("seconds", [0.5, 3, 3.001, 7.3])
def test_pieces_meet_in_pauses_and_hold_each_sample_once(seconds):
    audio = np.random.default_rng(0).uniform(-1, 1, round(seconds * 16000)).astype(np.float32)
    pauses = [2.3, 4.8, 6.5]
    for middle in pauses:
        audio[round((middle - 0.1) * 16000) : round((middle + 0.1) * 16000)] = 0
    pieces = list(cut_at_pauses(array_sound(audio, 16000).windows(Windowing(16000, 3, 2)), 2))
    assert np.array_equal(np.concatenate([piece.samples for piece in pieces]), audio)
    assert [p.start for p in pieces] == pytest.approx([0, *pauses][: len(pieces)], abs=1e-3)


def test_only_the_formats_that_need_times_are_refused(checkpoint, clips, capfd):
    flags = ["--checkpoint", str(checkpoint), str(clips[0]), "--format"]
    assert transcribe.main([*flags, "jsonl"]) == 0
    record = json.loads(capfd.readouterr().out)
    assert record["text"] and record["words"] == []
    for name in ("ctm", "srt"):
        with pytest.raises(nunatak.UserError, match="need word times"):
            transcribe.main([*flags, name])
    with pytest.raises(nunatak.UserError, match="need word times"):
        nunatak.Recognizer(checkpoint).transcribe(clips[0]).to_srt()


@pytest.mark.parametrize("method", ["ctc-decoding", "attention-decoder"])
def test_a_method_for_another_head_names_the_one_that_works(checkpoint, method):
    with pytest.raises(nunatak.UserError, match=r"no CTC output.*one of: head-greedy-search"):
        nunatak.Recognizer(checkpoint, method=method)
