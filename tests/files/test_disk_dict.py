"""The dictionary that keeps stage 1's utterances on disk."""

import random

from nunatak.files.disk_dict import DiskDict


def test_it_acts_as_a_sorted_dict():
    rng, ours, plain = random.Random(0), DiskDict(), {}
    for number in range(3000):
        key = "".join(rng.choices("aZ \0é\uffff\U0001f600\udcff", k=rng.randrange(4)))
        if rng.random() < 0.3:
            assert ours.pop(key, None) == plain.pop(key, None)
        else:
            ours[key] = plain[key] = {"number": number}
    assert len(ours) == len(plain) and list(ours.items()) == sorted(plain.items())
    assert list(ours.stream()) == [plain[key] for key in sorted(plain)]
