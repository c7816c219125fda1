"""Counting words quickly, and sampling more transcripts than stage 2 learns from."""

import hashlib
import json
import random
from collections import Counter

from nunatak.files import digest
from nunatak.text.sample import Transcripts, count_words
from nunatak.text.words import split_words


def test_the_quick_count_agrees_with_the_rule_for_words():
    rng = random.Random(0)
    for _ in range(300):
        lines = [
            "".join(rng.choices("ab é7'-, \t你好ーกิ，𠀀я", k=rng.randrange(20))) for _ in range(3)
        ]
        words = [word for line in lines for word in split_words(line) if word.strip("'-,，")]
        assert count_words(lines) == len(words)


def test_a_sample_is_even_and_bounded_and_has_every_character(monkeypatch):
    monkeypatch.setattr("nunatak.text.sample.MAX_WORDS", 3000)
    texts = [f"{part} B C" for part in "WXYZ" for _ in range(2500)]
    texts[7777] = "Z B Ω"
    transcripts = Transcripts(lambda: iter(texts))
    assert 3000 <= count_words([*transcripts.sample]) <= 3006 and "Z B Ω" in transcripts.sample
    parts = Counter(text[0] for text in transcripts.sample)
    assert all(248 <= parts[part] <= 252 for part in "WXYZ")
    assert list(transcripts) == texts


def test_a_corpus_within_the_limit_is_whole():
    texts = ["A B", "", "你好"]
    transcripts = Transcripts(lambda: texts)
    assert list(transcripts.sample) == list(transcripts) == texts


def test_a_stream_of_transcripts_has_the_key_of_their_list():
    for texts in ([], ["A"], ['"é"', "", "你\n"]):
        as_json = json.dumps([texts, {"b": 1, "a": None}], sort_keys=True)
        wanted = hashlib.sha256(as_json.encode()).hexdigest()[:16]
        assert digest(iter(texts), {"b": 1, "a": None}) == wanted
