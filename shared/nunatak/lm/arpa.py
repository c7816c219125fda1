"""Reading ARPA files into arrays."""

import logging
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nunatak.errors import UserError
from nunatak.files import read_lines

SENTENCE_START, SENTENCE_END, UNKNOWN_WORD = "<s>", "</s>", "<unk>"
MAX_NGRAMS = 200_000_000
MAX_ORDER = 16
LOG10_ZERO = -99.0  # how ARPA files write a probability of zero

_COUNT = re.compile(r"ngram\s+(\d{1,9})\s*=\s*(\d{1,18})", re.IGNORECASE)
_FIELD = re.compile(r"[^ \t]+")  # other white space, such as U+00A0, can be part of a word
_REBUILD = "Download or build the language model again."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ngrams:
    """The n-grams of one order, in the file's order. Scores are finite natural logs."""

    words: NDArray[np.int32]  # (count, order), indexes of `Arpa.vocabulary`
    log_probs: NDArray[np.float32]  # (count,)
    backoffs: NDArray[np.float32]  # (count,), 0 where the file gives none


@dataclass(frozen=True)
class Arpa:
    path: Path
    vocabulary: list[str]  # word i is row i of the unigrams
    ngrams: list[Ngrams]  # ngrams[0] holds the unigrams

    @property
    def order(self) -> int:
        return len(self.ngrams)


def read_arpa(path: Path) -> Arpa:
    """Read a plain or gzipped ARPA file. An n-gram of order n takes 4n + 8 bytes."""
    lines = read_lines(path)
    counts, number, heading = _read_header(path, lines)
    word_ids: dict[str, int] = {}
    ngrams = []
    for order, count in enumerate(counts, 1):
        if count == 0 and heading != f"\\{order}-grams:":
            continue
        _expect(f"\\{order}-grams:", heading, path, number)
        section, number, heading = _read_section(path, lines, order, count, word_ids)
        ngrams.append(section)
    _expect("\\end\\", heading, path, number)
    if extra := next(lines, None):  # reading to the end also checks gzip's checksum
        raise UserError(
            f"{path}:{extra[0]}: there is text after \\end\\. Keep one model in a file."
        )
    while not len(ngrams[-1].words):
        ngrams.pop()
    return Arpa(path, list(word_ids), ngrams)


def count_ngrams(path: Path) -> int:
    """From the header alone."""
    return sum(_read_header(path, read_lines(path))[0])


def _expect(wanted: str, found: str, path: Path, number: int) -> None:
    if found != wanted:
        raise UserError(f"{path}:{number}: expected {wanted} but found '{found[:40]}'. {_REBUILD}")


def _read_header(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[list[int], int, str]:
    """The count of each order, then the number and text of the line after the counts."""
    _refuse_kenlm_binary(path)
    if not any(line.strip().lower() == "\\data\\" for _, line in lines):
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
                f"order {MAX_ORDER}. Prune it, for example with `kaldingram prune`."
            )
    raise UserError(f"{path}: the file ends inside its header. {_REBUILD}")


def _refuse_kenlm_binary(path: Path) -> None:
    try:
        with path.open("rb") as file:
            is_binary = path.is_file() and file.read(7) == b"mmap lm"
    except OSError:
        return  # `read_lines` reports it
    if is_binary:
        raise UserError(f"{path}: this is a KenLM binary. Give the ARPA file it was built from.")


def _read_section(
    path: Path, lines: Iterator[tuple[int, str]], order: int, count: int, word_ids: dict[str, int]
) -> tuple[Ngrams, int, str]:
    """One order's n-grams, then the number and text of the next heading. Fills `word_ids`."""
    words, log_probs, backoffs = array("i"), array("f"), array("f")
    word_id, end = word_ids.__getitem__, order + 1
    seen = 0
    for number, line in lines:
        fields = line.split() if line.isascii() else _FIELD.findall(line)
        if fields[0][0] == "\\":
            break
        seen += 1
        if seen > count:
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
        raise UserError(
            f"{path}:{number}: the header promises {count:,} {order}-grams, but there are "
            f"{'more' if seen > count else f'{seen:,}'}. Correct the header. {_REBUILD}"
        )
    table = np.frombuffer(words, np.int32).reshape(-1, order)
    section = Ngrams(table, _natural_logs(log_probs), _natural_logs(backoffs))
    return section, number, line.strip().lower()


def _natural_logs(log10s: "array[float]") -> NDArray[np.float32]:
    values = np.frombuffer(log10s, np.float32)
    np.maximum(values, LOG10_ZERO, out=values)
    values *= math.log(10)
    return values
