"""A plain label in the style of a hypothesis."""

import random

import pytest

from nunatak.text.punctuation import are_plain, punctuated


@pytest.mark.parametrize(
    ("label", "hypothesis", "wanted"),
    [
        ("WELL I SAW ANN", ' "Well, I saw Ann."', "Well, I saw Ann."),
        ("MISTER HALL PAID FIVE", "Mr. Hall paid 5.", "Mister Hall paid five."),
        ("A WELL KNOWN BAY HE SAID", "A well-known day, he said", "A well known bay, he said"),
        ("TELL US NOW", "Tell U.S. now", "Tell Us now"),
        ("YES", "", "yes"),
    ],
)
def test_examples(label, hypothesis, wanted):
    assert punctuated(label, hypothesis)[0] == wanted


def test_the_labels_words_never_change():
    rng, words = random.Random(0), ["a", "b", "it's", "ёж"]
    forms = [*words, "A,", "B.", "It's", "...", '"b"', "a-b", "5", "[music]", "Ёж?!"]
    for _ in range(500):
        label = rng.choices(words, k=rng.randrange(6))
        text, matches = punctuated(
            " ".join(label), " ".join(rng.choices(forms, k=rng.randrange(6)))
        )
        assert [word.rstrip(".,?!").lower() for word in text.split()] == label
        assert matches <= len(label)


def test_only_one_case_without_marks_is_plain():
    assert are_plain(["IT'S A", "B"]) and are_plain(["да нет"])
    assert not any(map(are_plain, (["It is"], ["yes", "no."], ["你好 OK"], ["שלום"], [])))
