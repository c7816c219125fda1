"""Building a graph's folder from a tokenizer and an ARPA file, and reusing one that is built."""

import errno
import json
import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import kaldifst

from nunatak.decoding.graph.fst import Fst, read_fst, write_fst
from nunatak.decoding.graph.grammar import make_grammar
from nunatak.decoding.graph.lexicon import Lexicon, make_lexicon, make_lexicon_fst
from nunatak.decoding.graph.topology import add_ctc_topology
from nunatak.decoding.lm.arpa import count_ngrams, read_arpa, read_words
from nunatak.decoding.lm.units import Alphabet
from nunatak.errors import UserError
from nunatak.files import (
    Stamp,
    cache_folder,
    content_hash,
    digest,
    json_line,
    locked,
    remove_unfinished_writes,
    write_text,
)
from nunatak.prepare.migrations import graph_revisions
from nunatak.text.tokenizer import Tokenizer

HLG_FILE, GRAMMAR_FILE = "HLG.fst", "G.fst"
_WORDS_FILE, _UNITS_FILE = "words.txt", "units.json"
_FORMAT_VERSION = 1  # raise it when the same inputs give another graph
_BUILD_WAIT_SECONDS = 6 * 3600
# The peak memory of a build for each n-gram, as tools/benchmarks/lm.py measures it. It grows with
# the number of tokens that spell a word of the vocabulary.
_MIN_BYTES_PER_NGRAM, _BYTES_PER_TOKEN = 1150, 240
_ANY_LABEL = range(2**31)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    """The words that a graph writes, and whether they are single tokens."""

    words: list[str]  # by label; label 0 is epsilon
    over_tokens: bool


def build_graph(tokenizer: Tokenizer, arpa_path: Path, out_dir: Path) -> list[Path]:
    """Write the lexicon, the words and the HLG into `out_dir`, and return the files."""
    arpa = read_arpa(arpa_path)
    lexicon = make_lexicon(arpa, tokenizer)
    backoff_label = len(lexicon.words) + 2
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".build-", dir=out_dir) as scratch:
        lg = _compose(
            make_lexicon_fst(lexicon, tokenizer.vocab_size, backoff_label),
            make_grammar(arpa, lexicon.arpa_ids, backoff_label),
            Path(scratch),
        )
        hlg = add_ctc_topology(lg, tokenizer.vocab_size)
        del lg  # it maps a file in the scratch folder
    write_fst(hlg, out_dir / HLG_FILE)
    entries = (
        " ".join([word, *(tokenizer.symbols[token] for token in spelling)]) + "\n"
        for word, spelling in zip(lexicon.words, lexicon.spellings, strict=True)
    )
    write_text(out_dir / "lexicon.txt", "".join(entries))
    logger.info("%s: %d words, %d arcs", out_dir / HLG_FILE, len(lexicon.words), len(hlg.arcs))
    return [out_dir / HLG_FILE, out_dir / "lexicon.txt", *_write_vocabulary(lexicon, out_dir)]


def estimate_build_bytes(tokenizer: Tokenizer, arpa_path: Path) -> int:
    """About how much memory `build_graph` will take. Only the file's unigrams are read."""
    words, alphabet = read_words(arpa_path), Alphabet(tokenizer)
    sample = words[:: len(words) // 1000 + 1]
    tokens = tokenizer.encode(" ".join(alphabet.spell(word) or word for word in sample))
    bytes_per_ngram = _BYTES_PER_TOKEN * len(tokens) // max(len(sample), 1)
    return count_ngrams(arpa_path) * max(bytes_per_ngram, _MIN_BYTES_PER_NGRAM)


def cached_graph(tokenizer: Tokenizer, arpa_path: Path, cache_dir: Path) -> Path:
    """The folder that holds the graph for this tokenizer and model, built if it is missing.

    It lies in `cache_dir`, or in the user's cache if `cache_dir` lacks it and is read-only.
    """
    return _cached(build_graph, "HLG", tokenizer, arpa_path, cache_dir)


def cached_grammar(tokenizer: Tokenizer, arpa_path: Path, cache_dir: Path) -> Path:
    """Like `cached_graph`, but for G alone, as a rescoring model may be too large for an HLG."""
    return _cached(_build_grammar, "G", tokenizer, arpa_path, cache_dir)


def read_vocabulary(folder: Path) -> Vocabulary:
    try:
        lines = (folder / _WORDS_FILE).read_bytes().decode().split("\n")[:-1]
        over_tokens = json.loads((folder / _UNITS_FILE).read_bytes())["over_tokens"]
    except (ValueError, KeyError):
        raise UserError(f"{folder}: a file is damaged. Delete the folder to rebuild it.") from None
    return Vocabulary(words=[line.rpartition(" ")[0] for line in lines], over_tokens=over_tokens)


def _write_vocabulary(lexicon: Lexicon, out_dir: Path) -> list[Path]:
    table = "".join(f"{word} {i}\n" for i, word in enumerate(["<eps>", *lexicon.words]))
    write_text(out_dir / _WORDS_FILE, table)
    write_text(out_dir / _UNITS_FILE, json_line({"over_tokens": lexicon.over_tokens}))
    return [out_dir / _WORDS_FILE, out_dir / _UNITS_FILE]


def _build_grammar(tokenizer: Tokenizer, arpa_path: Path, out_dir: Path) -> list[Path]:
    arpa = read_arpa(arpa_path)
    lexicon = make_lexicon(arpa, tokenizer)
    write_fst(make_grammar(arpa, lexicon.arpa_ids, backoff_label=0), out_dir / GRAMMAR_FILE)
    return [out_dir / GRAMMAR_FILE, *_write_vocabulary(lexicon, out_dir)]


def _compose(lexicon: Fst, grammar: Fst, scratch: Path) -> Fst:
    """Compose L and G and determinize, so that words share prefixes and LM costs come early."""

    def to_kaldifst(fst: Fst, name: str, sort_type: str) -> kaldifst.StdVectorFst:
        write_fst(fst, scratch / name)
        converted = kaldifst.StdVectorFst(kaldifst.StdConstFst.read(str(scratch / name)))
        kaldifst.arcsort(converted, sort_type=sort_type)
        return converted

    lg = kaldifst.compose(to_kaldifst(lexicon, "L", "olabel"), to_kaldifst(grammar, "G", "ilabel"))
    kaldifst.determinize_star(lg, delta=1e-5)
    if not kaldifst.StdConstFst(lg).write(str(scratch / "LG")):
        raise UserError(f"{scratch.parent}: cannot write the graph. Check the free space.")
    return read_fst(scratch / "LG", inputs=_ANY_LABEL, outputs=_ANY_LABEL)


def _cached(
    build: Callable[[Tokenizer, Path, Path], list[Path]],
    name: str,
    tokenizer: Tokenizer,
    arpa_path: Path,
    cache_dir: Path,
) -> Path:
    key = digest(
        _FORMAT_VERSION, tokenizer.state(), content_hash(arpa_path), *graph_revisions(tokenizer)
    )
    build_in = partial(build, tokenizer, arpa_path)
    try:
        return _build_once(build_in, cache_dir / f"{name}-{key}", key, arpa_path)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
    folder = cache_folder("graphs") / f"{name}-{key}"
    logger.info("%s cannot be written, so the graph is kept in %s.", cache_dir, folder.parent)
    return _build_once(build_in, folder, key, arpa_path)


def _build_once(
    build_in: Callable[[Path], list[Path]], folder: Path, key: str, arpa_path: Path
) -> Path:
    stamp = Stamp(folder / ".done", key)
    if stamp.is_current():
        return folder
    busy = f"{folder}: another process is still building this graph. Wait for it, or stop it."
    with locked(
        folder.with_name(f".{folder.name}.lock"), wait_seconds=_BUILD_WAIT_SECONDS, busy=busy
    ):
        if not stamp.is_current():  # another rank may have built it meanwhile
            logger.info("Building %s from %s", folder, arpa_path)
            stamp.clear()
            remove_unfinished_writes(folder)
            for scratch in folder.glob(".build-*"):
                shutil.rmtree(scratch)
            stamp.write(build_in(folder))
    return folder
