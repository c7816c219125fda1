"""LODR (low-order density ratio): the n-gram that is subtracted beside a neural LM."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from nunatak.data.cuts import read_manifest
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.decoding.search import Source
from nunatak.errors import UserError
from nunatak.files import content_hash, digest, file_state
from nunatak.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def load_lodr(path: Path | None, tokenizer: Tokenizer) -> tuple[LanguageModel, Source]:
    if path is None:
        raise UserError(
            "LODR needs --lodr-lm here. Give the exp/lodr-*.arpa that decode.py --lodr true wrote."
        )
    logger.info("LODR's n-gram: %s", path)
    lm = LanguageModel(path, tokenizer)
    if not len(lm.tables.tokens.word_ids):
        raise UserError(
            f"{path} is an LM of words, and LODR needs one of the model's tokens. Leave out "
            "--lodr-lm, and decode.py --lodr true estimates one."
        )
    return lm, Source(str(path), content_hash(path)[:16])


def estimate_lodr(
    manifests: Sequence[Path],
    normalize: Callable[[str], str],
    tokenizer: Tokenizer,
    order: int,
    folder: Path,
) -> Path:
    """A token n-gram of the training transcripts. It is estimated again if they change."""
    key = digest([file_state(path) for path in manifests], tokenizer.state())
    path = folder / f"lodr-{order}-gram-{key[:8]}.arpa"
    if not path.is_file():
        cuts = (cut for manifest in manifests for cut in read_manifest(manifest))
        texts = (each.get("text") or "" for cut in cuts for each in cut.get("supervisions", ()))
        rows = (tokenizer.encode(normalize(text)) for text in texts)
        train_ngram(([tokenizer.symbols[token] for token in row] for row in rows), order, path)
    return path
