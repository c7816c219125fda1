"""Stage 2: train a tokenizer on the transcripts, in data/lang_char/ or data/lang_bpe_N/.

With --tokenizer, fit that file to the text instead, in data/lang_given/.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from nunatak.config import option
from nunatak.data.corpus import AsrDataModule
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.files import Stamp
from nunatak.prepare.manifests import training_indexes, training_texts
from nunatak.recipe.pipeline.steps import run_step
from nunatak.text.asr_rules import is_unspaced
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer
from nunatak.text.tokenizer.make import TrainingText, read_tokenizer
from nunatak.text.tokenizer.pieces import PieceModel, SentencePieceTokenizer
from nunatak.text.words import has_unspaced

logger = logging.getLogger("nunatak")


@dataclass(frozen=True)
class Options:
    """Tokenizer."""

    units: Literal["char", "bpe", "unigram", "auto"] = option(
        "bpe", "Token type; auto chooses by the script."
    )
    vocab_size: int = option(500, "Maximum vocabulary size.", at_least=4)
    tokenizer: Path | None = option(
        None, "SentencePiece model, tokens.txt or tokenizer.json to use."
    )


def adopt(path: Path, texts: Iterable[str], lang_dir: Path) -> None:
    """Fit a user's tokenizer to the text, and save it in `lang_dir` unless it is there."""
    tokenizer = read_tokenizer(path, TrainingText(lambda: texts, sum(1 for _ in texts)))
    stamp = Stamp(lang_dir / ".tokens.done", tokenizer.state())
    if not stamp.is_current():
        if lang_dir.resolve() in path.resolve().parents:
            raise UserError(f"{path}: stage 2 rewrites its folder. Give a copy from elsewhere.")
        WorkDir.save_tokens(lang_dir, tokenizer.save, stamp)


def suits_characters(texts: Iterable[str], vocab_size: int) -> bool:
    """True if the text is mostly unspaced, or has too many unspaced characters for BPE's size."""
    if is_unspaced("".join(islice(texts, 0, None, sum(1 for _ in texts) // 1000 + 1))):
        return True
    characters = "".join({" ", *chain.from_iterable(texts)})
    return has_unspaced(characters) and len(SPECIAL_SYMBOLS) + len(characters) > vocab_size


def has_other_pieces(lang_dir: Path, piece_model: PieceModel) -> bool:
    """As in icefall, lang_bpe_N holds pieces of either kind."""
    tokenizer = load_tokenizer(lang_dir)
    return isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.piece_model != piece_model


def train_tokenizer(module: AsrDataModule, work: WorkDir, options: Options) -> None:
    transcripts = training_texts(module, work)
    texts = transcripts.sample
    is_char = options.units == "char" or (
        options.units == "auto" and suits_characters(texts, options.vocab_size)
    )
    lang_dir = work.data / ("lang_char" if is_char else f"lang_bpe_{options.vocab_size}")
    stamp = Stamp(lang_dir / ".tokens.done", iter(transcripts))
    piece_model: PieceModel = "unigram" if options.units == "unigram" else "bpe"
    if options.tokenizer:
        lang_dir = work.data / "lang_given"
        adopt(options.tokenizer, texts, lang_dir)
    elif not stamp.is_current() or has_other_pieces(lang_dir, piece_model):
        if is_char:
            work.save_tokens(lang_dir, CharTokenizer.train(texts).save, stamp)
        else:
            pieces = SentencePieceTokenizer.train(
                texts, options.vocab_size, within_words=True, piece_model=piece_model
            )
            work.save_tokens(lang_dir, pieces.save, stamp)
    work.set_lang_dir(lang_dir)
    tokenizer = load_tokenizer(lang_dir)
    for index in training_indexes(module, work):  # Counted here, they keep no GPU waiting.
        index.token_counts(tokenizer)
    logger.info("%d tokens in %s", tokenizer.vocab_size, lang_dir)


if __name__ == "__main__":
    run_step(train_tokenizer, Options, __doc__)
