"""Whisper's byte-level BPE, with its language, task and timestamp tokens."""

import functools
import re
from collections.abc import Sequence
from typing import Any, Self

from nunatak.text.tokenizer import WORD_START, byte_pieces
from nunatak.text.tokenizer.foreign_vocabulary import piece_bytes
from nunatak.text.tokenizer.multilingual import MultilingualTokenizer
from nunatak.text.tokenizer.pieces import ByteFallback
from nunatak.text.words import has_unspaced

END, START, NO_TIMESTAMPS = "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"
TRANSLATE, TRANSCRIBE = "<|translate|>", "<|transcribe|>"
_SENTENCE_MARK = re.compile(r"[.,?!。，？！]")


class WhisperTokenizer(MultilingualTokenizer, ByteFallback):
    """`pieces` has every token by id, and `merges` the BPE's pairs, both as Hugging Face has them.

    An English-only model has the language tokens too, but was never trained on them.
    """

    sos_symbol, eos_symbol = START, END
    is_written = True

    def __init__(
        self,
        pieces: Sequence[str],
        merges: Sequence[str],
        is_multilingual: bool,
        languages: Sequence[str] = (),
    ) -> None:
        self.pieces, self.is_multilingual = pieces, is_multilingual
        first_control = pieces.index(END)
        self.control_symbols = pieces[first_control:]
        # As strings, these load far faster than 100,000 objects. No piece holds a line break.
        self._bpe_source = "\n".join(pieces[:first_control]), "\n".join(merges)
        letters = (byte_pieces.to_letters(piece_bytes(piece)) for piece in pieces[:first_control])
        super().__init__([*(s.replace(" ", WORD_START) for s in letters), *self.control_symbols])
        self._whole = set()
        self.transcribe_id, self.no_timestamps_id = self.find(TRANSCRIBE), self.find(NO_TIMESTAMPS)
        self.no_speech_id = self.no_timestamps_id - 1  # And <|0.00|> follows <|notimestamps|>.
        tags = pieces[self.sos_id + 1 : self.find(TRANSLATE)] if is_multilingual else ["<|en|>"]
        self.language_ids = {tag[2:-2]: self.find(tag) for tag in tags}
        self.languages = tuple(languages) if is_multilingual else ("en",)

    @property
    def prompt_length(self) -> int:
        """Start, language, task and <|notimestamps|>. English-only models lack the middle two."""
        return 4 if self.is_multilingual else 2

    @property
    def bpe(self) -> Any:
        """The text tokens as a `tokenizers.Tokenizer`, which is shared and must not be changed."""
        return _bpe(*self._bpe_source)

    def encode_verbatim(self, text: str) -> list[int]:
        if text.isupper() and not _SENTENCE_MARK.search(text):
            text = text.lower()  # These capitals carry no meaning, and split into rare pieces.
        # Whisper begins its text with a space, except in a script that has none.
        text = text if not text or has_unspaced(text[0]) else f" {text}"
        language = self.language_ids[self.languages[0] if self.languages else "en"]
        return [language, *self.bpe.encode(text, add_special_tokens=False).ids]

    def state(self) -> dict[str, Any]:
        return {
            "type": "whisper",
            "pieces": "\n".join(self.pieces),
            "merges": self._bpe_source[1],
            "is_multilingual": self.is_multilingual,
            "languages": list(self.languages),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        pieces, merges = state["pieces"].split("\n"), state["merges"].split("\n")
        return cls(pieces, merges, state["is_multilingual"], state["languages"])

    def table(self) -> str:
        return "".join(f"{piece} {i}\n" for i, piece in enumerate(self.pieces))


@functools.lru_cache(maxsize=1)
def _bpe(pieces: str, merges: str) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # Only training encodes.

    pairs = [merge.partition(" ")[::2] for merge in merges.split("\n") if merge]
    bpe = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces.split("\n"))}, pairs))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    return bpe
