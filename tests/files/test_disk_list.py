import random

import pytest

from nunatak.files import disk_list
from nunatak.files.disk_list import DiskList


@pytest.mark.parametrize("size", [0, 1, 3, 4, 12, 13])
def test_it_reads_as_a_list_does(monkeypatch, size):
    monkeypatch.setattr(disk_list, "BLOCK", 4)
    rng, expected = random.Random(size), [(n, str(n)) for n in range(size)]
    stored = DiskList(expected)
    assert len(stored) == size and list(zip(stored, stored, strict=True)) == [
        (e, e) for e in expected
    ]
    for _ in range(50):
        span = slice(rng.randint(-15, 15), rng.randint(-15, 15), rng.choice([1, 2, 5, -1]))
        assert stored[span] == expected[span]
    assert [stored[index] for index in range(-size, size)] == 2 * expected
    with pytest.raises(IndexError):
        stored[size]
