"""The vocabulary of a Hugging Face CTC model: its language, its blank and its symbols."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nunatak.errors import UserError
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START, Tokenizer

# Without speech, a trained model gives most of its probability to the blank and nearly none to
# its other special tokens. A model that shows no such difference keeps its declared blank.
_MIN_BLANK_PROBABILITY, _MIN_BLANK_RATIO = 0.25, 10
_BLANK_NAMES = ("<blank>", "<blk>", "<ctc_blank>", "[blank]", "[BLANK]")
_ADDED_TOKENS = 2  # transformers gives <s> and </s> outputs even if vocab.json lacks them
_DEFAULT_TOKENS = {
    "pad": "<pad>",
    "bos": "<s>",
    "eos": "</s>",
    "unk": "<unk>",
    "word_delimiter": "|",
}

SAVE_ONE_LANGUAGE = """\
from transformers import AutoProcessor, Wav2Vec2ForCTC
Wav2Vec2ForCTC.from_pretrained(model, target_lang=language, ignore_mismatched_sizes=True).save_pretrained(folder)
AutoProcessor.from_pretrained(model, target_lang=language).save_pretrained(folder)"""  # noqa: E501

logger = logging.getLogger(__name__)


class Vocabulary:
    """The symbols of `vocab.json`, each with its row among the model's `size` outputs.

    `table` is that file's content, and `settings` is the content of `tokenizer_config.json`.
    """

    def __init__(
        self, path: Path, table: dict[str, Any], settings: dict[str, Any], size: int
    ) -> None:
        self._path, self._settings, self._size = path, settings, size
        if table and all(isinstance(entry, dict) for entry in table.values()):
            table = self._choose_language(table)
        if not table or not all(isinstance(row, int) and row >= 0 for row in table.values()):
            raise UserError(f"{path}: expected a number for each token. Fetch the model again.")
        self._rows: dict[str, int] = {symbol: row for symbol, row in table.items() if row < size}

    def _choose_language(self, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """MMS lists many languages, but `model.safetensors` holds the output layer of only one."""
        language = next(iter(tables)) if len(tables) == 1 else self._settings.get("target_lang")
        if language not in tables:
            fault = "tokenizer_config.json names none of them as its target_lang"
        elif len(tables) > 1 and not 0 <= self._size - len(tables[language]) <= _ADDED_TOKENS:
            fault = f"the model's {self._size} outputs are not those of its target_lang, {language}"
        else:
            if len(tables) > 1:
                logger.warning(
                    f"{self._path} lists {len(tables)} languages, and the model is set to "
                    f"{language}. For another, see 'MMS' in docs/reference/models.md."
                )
            return tables[language]
        raise UserError(
            f"{self._path} lists {len(tables)} languages, such as {', '.join(list(tables)[:3])}, "
            f"and {fault}. In Python, set `model` to the model's name, `language` to one of them "
            f"and `folder` to a new folder, run these lines, and use that folder:\n"
            f"{SAVE_ONE_LANGUAGE}"
        )

    def _special(self, role: str) -> str:
        token = self._settings.get(f"{role}_token") or _DEFAULT_TOKENS[role]
        return token["content"] if isinstance(token, dict) else token

    def find_blank(self, pad_token_id: int, probe: Callable[[], list[float]]) -> int:
        """The blank's row. `probe` gives each output's mean probability on audio without speech.

        transformers trains with the config's `pad_token_id` as the blank, and decodes with the
        tokenizer's pad token. fairseq trains with <s>, and not every conversion swaps the two.
        The files do not distinguish these cases, so the model's own output decides.
        """
        names = [*map(self._special, ("pad", "bos", "eos")), *_BLANK_NAMES]
        candidates = [self._rows[name] for name in names if name in self._rows]
        letters = {row for symbol, row in self._rows.items() if len(symbol) == 1}
        if 0 <= pad_token_id < self._size and not (pad_token_id in letters and candidates):
            candidates.insert(0, pad_token_id)
        if not candidates:
            raise UserError(
                f"{self._path}: no token is the blank. Set pad_token_id in config.json to its id."
            )
        declared = candidates[0]
        if len(set(candidates)) == 1:
            return declared
        probs = probe()
        likeliest = max(candidates, key=probs.__getitem__)
        if probs[likeliest] > max(_MIN_BLANK_PROBABILITY, _MIN_BLANK_RATIO * probs[declared]):
            logger.info(
                f"{self._path}: the model's blank is output {likeliest}, not its pad token."
            )
            return likeliest
        return declared

    def symbols_and_rows(self, blank: int) -> tuple[list[str], list[int | None]]:
        """Our symbols, and for each its row in the model's output, if it has one."""
        rows = {symbol: row for symbol, row in self._rows.items() if row != blank}
        # No CTC target holds these three. Where <s> is the blank, the pad token takes its place.
        pad, start, _ = (rows.pop(self._special(role), None) for role in ("pad", "bos", "eos"))
        special_rows = [
            blank,
            pad if start is None else start,
            rows.pop(self._special("unk"), None),
        ]
        ordered = sorted(rows, key=rows.__getitem__)
        symbols = list(SPECIAL_SYMBOLS)
        for symbol in ordered:
            if symbol in (self._special("word_delimiter"), " "):
                symbols.append(WORD_START)
            else:
                symbols.append(symbol.lower() if self._settings.get("do_lower_case") else symbol)
        return symbols, [*special_rows, *(rows[symbol] for symbol in ordered)]


def vocabulary_files(tokenizer: Tokenizer) -> tuple[dict[str, int], dict[str, Any]]:
    """The contents of `vocab.json` and `tokenizer_config.json`, with our ids."""
    delimiter = WORD_START if "|" in tokenizer.symbols else "|"
    # transformers joins tokens as they are, so a word piece keeps its space.
    symbols = [
        delimiter if symbol == WORD_START else symbol.replace(WORD_START, " ")
        for symbol in tokenizer.symbols
    ]
    settings = {
        "tokenizer_class": "Wav2Vec2CTCTokenizer",
        "pad_token": tokenizer.blank_symbol,
        "bos_token": tokenizer.sos_symbol,
        "eos_token": tokenizer.eos_symbol,
        "unk_token": tokenizer.unk_symbol,
        "word_delimiter_token": delimiter,
        "clean_up_tokenization_spaces": False,
    }
    return {symbol: i for i, symbol in enumerate(symbols)}, settings
