"""Splits dev and test off a corpus that has none. Shared audio stays in one part, on reruns too."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from nunatak.data.corpus import Split, Utterance
from nunatak.data.held_out import LEAST_OVERLAP
from nunatak.errors import UserError
from nunatak.files import digest
from nunatak.files.disk_list import DiskList
from nunatak.prepare.split_history import TRAIN, Entry, SplitHistory

logger = logging.getLogger(__name__)

_MAX_OVERSHOOT = 1.5  # A held-out part of whole speakers may be this multiple of its target size.

Link = tuple[int, int]  # indices of two entries that must stay in one part


def draw_parts(
    utterances: Sequence[Utterance], split: Split, history: SplitHistory, corpus: Path
) -> Sequence[Utterance]:
    """Give its part to each utterance that has a `split`, and add it to the history."""
    pool = DiskList(filter(_is_free, utterances))
    entries = history.entries_of(pool)
    parts = history.parts_of(entries, [TRAIN, *split.shares])
    if kept := sum(map(bool, parts)):
        logger.info("%d utterances keep their part of the split in %s.", kept, history.source)
    if kept < len(pool):
        if not (drawn := _draw(pool, entries, parts, history.entries, split)):
            if any(utterance.fault for utterance in utterances):
                return utterances  # The list of faults will say more than the error below.
            raise UserError(
                f"{corpus}: {len(pool)} utterances are too few to make "
                f"{' and '.join(split.shares)} from. Add more, or give --dev-share 0 "
                "--test-share 0."
            )
        parts = drawn
    wanted = [*split.shares, *[TRAIN] * (sum(split.shares.values()) < 1)]
    if pool and (missing := [part for part in wanted if part not in parts]):
        raise UserError(
            f"{corpus} has nothing for {missing[0]}: the split in {history.source} gave all of it "
            "to other parts. Add other speakers or recordings, or give another --split-seed and "
            "start from no model of that split."
        )
    history.add(entry._replace(part=part) for entry, part in zip(entries, parts, strict=True))
    chosen = iter(parts)
    return DiskList(_in_part(u, next(chosen)) if _is_free(u) else u for u in utterances)


def _is_free(utterance: Utterance) -> bool:
    return bool(utterance.split) and not utterance.fault


def _in_part(utterance: Utterance, part: str) -> Utterance:
    is_same = part == TRAIN and utterance.part.startswith(TRAIN)  # such as train-1
    return utterance if is_same else utterance._replace(part=part)


def _draw(
    pool: Sequence[Utterance],
    entries: Sequence[Entry],
    known: Sequence[str],
    earlier: Sequence[Entry],
    split: Split,
) -> list[str] | None:
    """Fill in the parts that are not `known`, by the largest unit of which there are enough."""
    everything = [*entries, *(e for e in earlier if e.part in (TRAIN, *split.shares))]
    needed = len(split.shares) + (sum(split.shares.values()) < 1)
    for unit, labels, links in _units(pool, everything):
        groups = _groups(labels, links, len(everything))
        if len({*groups[: len(pool)]} - {"", None}) < needed:
            continue
        parts: dict[str | None, str] = {}
        for group, part in zip(
            groups, [*known, *(e.part for e in everything[len(pool) :])], strict=True
        ):
            # Audio that was ever trained on is never held out.
            if part and parts.get(group) != TRAIN:
                parts[group] = part
        filled = [part or parts.get(group, "") for part, group in zip(known, groups, strict=False)]
        sizes = Counter(str(g) for g, part in zip(groups, filled, strict=False) if not part)
        if split.is_proposed:
            new = {str(group): u.part for group, u in zip(groups, pool, strict=False)}
        else:
            new = _hold_out(sizes, Counter(filter(None, filled)), split.shares, split.seed)
        logger.info("Made %s by %s, seed %d.", " and ".join(split.shares), unit, split.seed)
        return [p or new.get(str(g), TRAIN) for p, g in zip(filled, groups, strict=False)]
    return None


def _units(
    pool: Sequence[Utterance], entries: Sequence[Entry]
) -> Iterator[tuple[str, list[str], list[Link]]]:
    """Yield each unit's name, a label for each utterance, and the links beyond equal labels."""
    ids, overlaps = [u.id for u in pool], list(_overlaps(entries))
    yield "speaker", [u.speaker for u in pool], [*_equal(e.speaker for e in entries), *overlaps]
    yield "recording", [u.recording or u.id for u in pool], [*_equal(e.audio for e in entries)]
    yield "utterance", ids, overlaps
    # Here overlapping segments may be separated, and stage 1 then drops the training ones.
    yield "utterance", ids, [*_equal(entry.span for entry in entries)]
    yield "utterance", ids, []


def _equal(values: Iterable[object]) -> Iterator[Link]:
    firsts: dict[object, int] = {}
    return ((firsts.setdefault(value, index), index) for index, value in enumerate(values))


def _overlaps(entries: Sequence[Entry]) -> Iterator[Link]:
    tracks = defaultdict(list)
    for index, entry in enumerate(entries):
        tracks[entry.audio, entry.channel].append((entry.start, entry.end or math.inf, index))
    for spans in tracks.values():
        reach, last = -math.inf, 0
        for start, end, index in sorted(spans):
            if start < reach - LEAST_OVERLAP:
                yield last, index
            if end > reach:
                reach, last = end, index


def _groups(labels: Sequence[str], links: Iterable[Link], size: int) -> list[str | None]:
    """Name each entry's connected component after its least label. Later entries have no label."""
    from scipy.sparse import coo_array, csgraph  # It is slow to import, and a rerun needs none.

    edges = np.array([*_equal(labels), *links]).T
    graph = coo_array((np.ones(edges.shape[1]), edges), shape=(size, size))
    components = csgraph.connected_components(graph, directed=False)[1].tolist()
    names: dict[int, str] = {}
    for component, label in zip(components, labels, strict=False):
        names[component] = min(label, names.get(component, label))
    return [names.get(component) for component in components]


def _hold_out(
    sizes: Counter[str], settled: Counter[str], shares: Mapping[str, float], seed: int
) -> dict[str, str]:
    """Choose the groups that leave training, and their parts, whatever the input's order.

    `sizes` has the groups that are free to choose, and `settled` the parts' sizes without them.
    """
    free = sorted(sizes, key=lambda group: digest(seed, group))
    if sum(shares.values()) < 1 and free and not settled[TRAIN]:
        free.remove(max(free, key=sizes.__getitem__))  # Training keeps the largest group.
    parts: dict[str, str] = {}
    for part, share in shares.items():
        target, taken = share * (sizes.total() + settled.total()), settled[part]
        for group in free:
            if taken < target and taken + sizes[group] <= _MAX_OVERSHOOT * target:
                parts[group], taken = part, taken + sizes[group]
        if not taken and free:
            parts[min(free, key=sizes.__getitem__)] = part
        free = [group for group in free if group not in parts]
    return parts | (dict.fromkeys(free, list(shares)[-1]) if sum(shares.values()) == 1 else {})
