"""The TTS tokenizer: the characters of normalised text, or its phonemes."""

import functools
import json
import re
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nunatak.audio.espeak import Synthesizer
from nunatak.errors import UserError, describe
from nunatak.files import json_line, write_text
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, WORD_START
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer

PHONEMES_NAME = "phonemes.json"
_PAUSES = re.compile(r"""((?:[,.;:!?"()¿¡]|\B-+\B|-{2,})+)""")  # eSpeak would drop these.

_espeak = functools.cache(Synthesizer)


@functools.lru_cache(maxsize=50_000)
def phonemize(text: str, voice: str) -> str:
    """Write the text in IPA, and keep its punctuation in place."""
    pieces = _PAUSES.split(text)
    pieces[::2] = [
        piece.replace(words, _espeak().phonemes(words, voice))
        if (words := piece.strip())
        else piece
        for piece in pieces[::2]
    ]
    return " ".join("".join(pieces).split())


class SpokenTokenizer(CharTokenizer):
    """The input of a TTS model: characters, or phonemes if there is an eSpeak `voice`.

    With a voice, `characters` are those that a text may hold.
    """

    def __init__(self, symbols: Sequence[str], voice: str = "", characters: str = "") -> None:
        super().__init__(symbols)
        self._voice, self._characters = voice, characters

    @classmethod
    def learn(cls, texts: Iterable[str], voice: str = "") -> "SpokenTokenizer":
        characters, symbols = set(string.ascii_lowercase), {WORD_START}
        for text in texts:
            characters.update(text)
            symbols.update(phonemize(text, voice) if voice else text)
        known = "".join(sorted(characters)) if voice else ""
        return cls([*SPECIAL_SYMBOLS, *sorted(symbols - {" "})], voice, known)

    def spell(self, text: str) -> str:
        """Return the text as the model reads it, with a character for each token."""
        return phonemize(text, self._voice) if self._voice else text

    def encode(self, text: str) -> list[int]:
        return self.encode_verbatim(self.spell(text))  # A space is a pause, in any script.

    def unknown_characters(self, text: str) -> list[str]:
        known = {" ", *(self._characters or self.symbols)} - {WORD_START}
        return list(dict.fromkeys(c for c in text if c not in known))

    def unknown_phonemes(self, text: str) -> list[str]:
        return list(dict.fromkeys(c for c in self.spell(text) if c not in self._ids and c != " "))

    def state(self) -> dict[str, Any]:
        return {"symbols": self.symbols, "voice": self._voice, "characters": self._characters}

    def save(self, lang_dir: Path) -> list[Path]:
        if not self._voice:
            return super().save(lang_dir)
        facts = {"voice": self._voice, "characters": self._characters}
        write_text(lang_dir / PHONEMES_NAME, json_line(facts))
        return [lang_dir / PHONEMES_NAME, *super().save(lang_dir)]

    @classmethod
    def load(cls, lang_dir: Path) -> "SpokenTokenizer":
        table, path = load_tokenizer(lang_dir), lang_dir / PHONEMES_NAME
        if not isinstance(table, CharTokenizer):
            raise UserError(
                f"{lang_dir} holds word pieces, and synthesis takes characters or phonemes. Run "
                "this recipe's prepare.sh --stage 2"
            )
        try:
            return cls(table.symbols, **(json.loads(path.read_bytes()) if path.exists() else {}))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path}: damaged ({describe(error)}). Run stage 2 again.") from None
