"""Reading ARPA files into arrays."""

import logging
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nunatak.errors import UserError
from nunatak.files import read_lines

SENTENCE_START, SENTENCE_END, UNKNOWN_WORD = "<s>", "</s>", "<unk>"
MAX_NGRAMS = 200_000_000
MAX_ORDER = 16
LOG10_ZERO = -99.0  # ARPA files write a probability of zero like this.

_COUNT = re.compile(r"ngram\s+(\d{1,9})\s*=\s*(\d{1,18})", re.IGNORECASE)
_FIELD = re.compile(r"[^ \t]+")  # Other white space, such as U+00A0, can be part of a word.
_SPACES = " \t\n"
_MARKS = {SENTENCE_START, SENTENCE_END, UNKNOWN_WORD}
_BINARY_FORMATS = {
    b"mmap lm": "KenLM",
    b"blmt": "IRSTLM",
    b"Qblmt": "IRSTLM",
    b"SRILM_BINARY": "SRILM",
}
_REBUILD = "Download or build the language model again."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ngrams:
    """The n-grams of one order, in the file's order. Scores are finite natural logs."""

    words: NDArray[np.int32]  # These (count, order) numbers index `Arpa.vocabulary`.
    log_probs: NDArray[np.float32]  # (count,)
    backoffs: NDArray[np.float32]  # (count,). A weight that the file does not give is 0.


@dataclass(frozen=True)
class Arpa:
    """The contents of an ARPA file."""

    path: Path
    vocabulary: list[str]  # Word i is row i of the unigrams.
    ngrams: list[Ngrams]  # The first entry holds the unigrams.

    @property
    def order(self) -> int:
        return len(self.ngrams)


def read_arpa(path: Path) -> Arpa:
    """Read an ARPA file, which may be compressed. An n-gram of order n takes 4n + 8 bytes."""
    lines = read_lines(path, spaces=_SPACES)
    counts, number, heading = _read_header(path, lines)
    word_ids = _WordIds()
    ngrams = []
    for order, count in enumerate(counts, 1):
        if heading == "\\end\\" and not any(counts[order - 1 :]):
            break  # Some tools write no heading for an empty order.
        _expect(f"\\{order}-grams:", heading, path, number)
        section, number, heading = _read_section(path, lines, order, count, word_ids)
        ngrams.append(section)
    _expect("\\end\\", heading, path, number)
    for number, line in lines:  # Reading to the end also checks a compressed file's checksum.
        if line.lstrip().startswith("\\"):
            raise UserError(
                f"{path}:{number}: there is text after \\end\\ that is part of a model. "
                "Keep one model in a file."
            )
    if not len(ngrams[0].words):
        raise UserError(f"{path}: the model has no unigrams. {_REBUILD}")
    while not len(ngrams[-1].words):
        ngrams.pop()
    ngrams[0] = _pad_unigrams(ngrams[0], len(word_ids))
    return Arpa(path=path, vocabulary=list(word_ids), ngrams=ngrams)


def count_ngrams(path: Path) -> int:
    """Return how many n-grams the header promises. The rest of the file is not read."""
    return sum(_read_header(path, read_lines(path))[0])


def read_words(path: Path) -> list[str]:
    """List the words of the unigrams. The rest of the file is not read, and nothing is checked."""
    lines = read_lines(path)
    _read_header(path, lines)
    rows = takewhile(lambda fields: fields[0][0] != "\\", (line.split() for _, line in lines))
    return [fields[1] for fields in rows if len(fields) > 1]


class _WordIds(dict[str, int]):
    """The row of each word among the unigrams. Only <s>, </s> and <unk> may first appear later."""

    def __missing__(self, word: str) -> int:
        if word.lower() not in _MARKS:
            raise KeyError(word)
        return self.setdefault(word, len(self))


def _pad_unigrams(unigrams: Ngrams, size: int) -> Ngrams:
    """Add a row, with a probability of zero, for each mark that only longer n-grams hold."""
    padding = (0, size - len(unigrams.words))
    return Ngrams(
        words=np.arange(size, dtype=np.int32)[:, None],
        log_probs=np.pad(unigrams.log_probs, padding, constant_values=LOG10_ZERO * math.log(10)),
        backoffs=np.pad(unigrams.backoffs, padding),
    )


def _expect(wanted: str, found: str, path: Path, number: int) -> None:
    if found != wanted:
        raise UserError(f"{path}:{number}: expected {wanted} but found '{found[:40]}'. {_REBUILD}")


def _read_header(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[list[int], int, str]:
    """Return the count of each order, and the number and text of the line that follows them."""
    _refuse_binary(path)
    for _, line in lines:
        if line.strip() == "iARPA" or line.startswith("qARPA"):
            raise UserError(
                f"{path}: this is IRSTLM's {line.strip()[:5]} format, not plain ARPA. "
                "Convert it with `compile-lm --text=yes`, without quantising it."
            )
        if line.strip().lower() == "\\data\\":
            break
    else:
        raise UserError(
            f"{path}: not an ARPA file, since it has no \\data\\ line. "
            "Give an n-gram model in ARPA format, or train one on this text with --lm-text."
        )
    counts: list[int] = []
    for number, line in lines:
        match = _COUNT.fullmatch(line.strip())
        if match is None and counts and counts[0]:
            return counts, number, line.strip().lower()
        if match is None or int(match[1]) != len(counts) + 1:
            raise UserError(
                f"{path}:{number}: expected 'ngram {len(counts) + 1}=COUNT', "
                f"with at least one unigram in the model. {_REBUILD}"
            )
        counts.append(int(match[2]))
        if sum(counts) > MAX_NGRAMS or len(counts) > MAX_ORDER:
            raise UserError(
                f"{path}:{number}: the model is over the limit of {MAX_NGRAMS:,} n-grams or of "
                f"order {MAX_ORDER}. Prune it, for example with SRILM's `ngram -prune`."
            )
    raise UserError(f"{path}: the file ends inside its header. {_REBUILD}")


def _refuse_binary(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(16) if path.is_file() else b""
    except OSError:
        return  # `read_lines` reports it.
    for signature, tool in _BINARY_FORMATS.items():
        if start.startswith(signature):
            raise UserError(
                f"{path}: {tool} binary files cannot be read. Give the ARPA file it was built from."
            )


def _read_section(
    path: Path, lines: Iterator[tuple[int, str]], order: int, count: int, word_ids: _WordIds
) -> tuple[Ngrams, int, str]:
    """Return one order's n-grams, and the line number and text of the heading that follows them.

    Reading the unigrams fills `word_ids`.
    """
    words, log_probs, backoffs = array("i"), array("f"), array("f")
    word_id, end = word_ids.__getitem__, order + 1
    seen, most = 0, _highest_plausible(count)
    for number, line in lines:
        fields = line.split() if line.isascii() else _FIELD.findall(line)
        if fields[0][0] == "\\":
            break
        seen += 1
        if seen > most:
            break
        try:
            log_prob = float(fields[0])
            backoff = 0.0 if len(fields) == end else float(fields[end])
            # Some tools round a probability of 1 to just above it. NaN fails the test too.
            if len(fields) > end + 1 or not (log_prob < 0.01 and backoff < 1000):
                raise ValueError
            if order == 1:
                if fields[1] in word_ids:
                    logger.warning("%s:%d: skipping a second '%s'", path, number, fields[1])
                    continue
                word_ids[fields[1]] = len(word_ids)
            words.extend(map(word_id, fields[1:end]))
        except (ValueError, IndexError):
            raise UserError(
                f"{path}:{number}: expected a log10 probability of at most 0, {order} word(s) and "
                f"an optional back-off weight, but found '{line[:60]}'. {_REBUILD}"
            ) from None
        except KeyError as error:
            raise UserError(
                f"{path}:{number}: the word {error} is not among the unigrams. {_REBUILD}"
            ) from None
        log_probs.append(log_prob)
        backoffs.append(backoff)
    else:
        raise UserError(f"{path}: the file is cut short in its {order}-grams. {_REBUILD}")
    if seen != count:
        found = f"over {most:,}" if seen > most else f"{seen:,}"
        mismatch = (
            f"{path}:{number}: the header promises {count:,} {order}-grams, but there are {found}."
        )
        if seen > most or count > _highest_plausible(seen):
            raise UserError(
                f"{mismatch} If none were lost or added by mistake, correct the header."
            )
        logger.warning("%s Using those that are there.", mismatch)
    table = np.frombuffer(words, np.int32).reshape(-1, order)
    section = Ngrams(
        words=table, log_probs=_natural_logs(log_probs), backoffs=_natural_logs(backoffs)
    )
    return section, number, line.strip().lower()


def _highest_plausible(count: int) -> int:
    """Tools that drop or add n-grams often leave the header as it was, but not wrong by double."""
    return 2 * count + 10


def _natural_logs(log10s: "array[float]") -> NDArray[np.float32]:
    values = np.frombuffer(log10s, np.float32)
    np.maximum(values, LOG10_ZERO, out=values)
    values *= math.log(10)
    return values
