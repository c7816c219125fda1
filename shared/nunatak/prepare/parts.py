"""A recipe's utterances, sorted into parts on disk, so that memory does not grow with a corpus."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from nunatak.data.corpus import Utterance
from nunatak.files.disk_dict import DiskDict
from nunatak.prepare.faults import EXCLUDED


class Part:
    """One part's utterances, which it gives in the order of their ids."""

    def __init__(self) -> None:
        self._utterances = DiskDict[Utterance]()
        self.size, self.has_stated_lengths, self.has_written_text = 0, False, False
        self.excluded: set[str] = set()  # These ids come with the fault `EXCLUDED`.

    def add(self, utterance: Utterance) -> None:
        self._utterances[f"{utterance.id}\0{self.size:012}"] = utterance  # An id may be repeated.
        self.size += 1
        self.has_stated_lengths |= bool(utterance.stated)
        self.has_written_text |= bool(utterance.written)

    def __iter__(self) -> Iterator[Utterance]:
        for each in self._utterances.stream():
            yield each._replace(fault=EXCLUDED) if each.id in self.excluded else each


def into_parts(utterances: Iterable[Utterance]) -> dict[str, Part]:
    parts = defaultdict[str, Part](Part)
    for utterance in utterances:
        parts[utterance.part].add(utterance)
    return dict(sorted(parts.items()))
