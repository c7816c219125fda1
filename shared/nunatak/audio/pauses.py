"""Segments a sequence of timed words at pauses, into utterances short enough to train on."""

from collections.abc import Sequence

import numpy as np

LONG_PAUSE = 1.0  # Seconds, as all of these. Such a pause always ends an utterance.
SHORT_PAUSE = 0.2  # This ends one after a sentence. A shorter gap may lie within speech.
MARGIN = 0.4  # maximum silence kept before the first word and after the last
_SHORT_UTTERANCE = 2.0  # A cut that leaves a shorter piece needs a pause twice as long.


def cut_at_pauses(
    starts: np.ndarray, ends: np.ndarray, max_seconds: float, ends_sentence: Sequence[bool] = ()
) -> list[range]:
    """Return the words of each utterance, in order. Times are in seconds, with one for each word.

    With its margins, no utterance of several words is longer than `max_seconds`.
    """
    pauses = starts[1:] - ends[:-1]
    is_cut = pauses >= LONG_PAUSE
    if len(ends_sentence):
        is_cut |= np.array(ends_sentence[:-1], bool) & (pauses >= SHORT_PAUSE)
    edges = [0, *(np.flatnonzero(is_cut) + 1).tolist(), len(starts)]
    waiting, done = list(map(range, edges[:-1], edges[1:]))[::-1], []
    while waiting:
        words = waiting.pop()
        first, last = words.start, words.stop - 1
        if len(words) < 2 or ends[last] - starts[first] + 2 * MARGIN <= max_seconds:
            done.append(words)
            continue
        shorter = np.minimum(
            ends[first:last] - starts[first], ends[last] - starts[first + 1 : last + 1]
        )
        # Among pauses of equal length, the one nearest to the middle wins.
        merit = pauses[first:last] / (1 + (shorter < _SHORT_UTTERANCE)) + shorter / 1e7
        place = first + 1 + int(merit.argmax())
        waiting += [range(place, words.stop), range(first, place)]
    return [words for words in done if words]
