"""Cutting long audio into windows, joining them, and writing what was heard."""

import json

import numpy as np
import pytest
import torch

from nunatak.audio.windows import Windowing, array_sound
from nunatak.decoding.timing.seams import find_seam
from nunatak.errors import UserError
from nunatak.inference.transcribe.names import recording_names
from nunatak.inference.transcribe.transcript import Transcript, Word
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer

TOKENIZER = CharTokenizer([*SPECIAL_SYMBOLS, "A", "B", "▁"])


def array_windows(array, rate, windowing):
    return array_sound(array, rate).windows(windowing)


def test_windows_hold_the_samples_that_their_times_say():
    rng = np.random.default_rng(0)
    for length in [1, 999, 1000, 1001, 1760, 1761, *rng.integers(1, 9000, 20)]:
        samples = np.arange(length, dtype=np.float32)
        windows = list(array_windows(samples, 1000, Windowing(1000, 1.0, 0.76)))
        for number, window in enumerate(windows):
            assert np.array_equal(window.samples, samples[760 * number :][:1000])
            assert window.start == pytest.approx(0.76 * number)
            assert window.is_last == (window.samples[-1] == length - 1) == (window is windows[-1])


def test_a_short_recording_stays_whole():
    def sizes(length):
        windows = array_windows(np.zeros(length), 1000, Windowing(1000, 1, 0.8, whole_seconds=3))
        return [len(window.samples) for window in windows]

    assert (sizes(3000), sizes(3001)) == ([3000], [1000, 1000, 1000, 601])


@pytest.mark.parametrize(
    ("array", "rate"),
    [
        (np.zeros(100), None),
        (np.zeros(0), 16000),
        (np.full(100, np.nan), 16000),
        (np.zeros((2, 2, 2)), 16000),
        (np.zeros((100, 80)), 16000),
        (np.zeros(100, np.int64), 16000),
    ],
)
def test_an_array_that_is_not_audio_is_refused(array, rate):
    with pytest.raises(UserError, match="an array"):
        list(array_windows(array, rate, Windowing(16000, 30, 24)))


def best_tokens(path):
    ids = [{".": 0, "A": 3, "B": 4, " ": 5}[c] for c in path]
    return torch.tensor(ids, dtype=torch.long)


def test_the_seam_is_between_words_where_both_windows_pause():
    earlier = "AB...A......B.. ..A..B.A"
    later = "..A...A.....B... .A..B.A"  # the longer pause is inside a word
    assert 13 <= find_seam(best_tokens(earlier), best_tokens(later), TOKENIZER) <= 16


def test_with_no_pause_the_seam_is_in_the_middle():
    assert find_seam(best_tokens("AB" * 6), best_tokens("BA" * 6), TOKENIZER) == 6
    assert find_seam(best_tokens(""), best_tokens(""), TOKENIZER) == 0


def test_formats():
    words = (Word("A", 0.04, 0.5, 0.9), Word("B", 0.6, 1.0, 1.0), Word("C", 3661.2, 3662.0, 0.5))
    transcript = Transcript("a\tb\n\udce9.wav", "A B C", 3663.0, words)
    assert transcript.to_text() == "a\\tb\\n\udce9.wav\tA B C\n"
    assert json.loads(transcript.to_jsonl().encode())["path"] == transcript.path
    assert transcript.to_ctm("my talk").startswith("my_talk 1 0.040 0.460 A 0.900\n")
    assert transcript.to_srt() == (
        "1\n00:00:00,040 --> 00:00:01,500\nA B\n\n2\n01:01:01,200 --> 01:01:02,500\nC\n\n"
    )
    assert "\nAB\n" in Transcript(None, "ABC", 3663.0, words).to_srt()


def test_recordings_with_one_stem_get_names_of_their_own():
    paths = ["d/a/x.wav", "d/b/x.wav", "d/b/x.mp3", "d/b/y.wav"]
    assert list(recording_names(paths).values()) == ["a/x.wav", "b/x.wav", "b/x.mp3", "y"]
