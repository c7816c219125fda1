"""The tokenizer of a model that is told the language of each utterance."""

import copy
import difflib
from collections.abc import Mapping, Sequence
from typing import Self

from nunatak.errors import UserError
from nunatak.text.languages import CODES, language_code
from nunatak.text.tokenizer import Tokenizer


class MultilingualTokenizer(Tokenizer):
    """An encoded text begins with the token of the first of `languages`."""

    language_ids: Mapping[str, int]  # by code

    def known_language(self, name: str) -> str:
        """The code of a language that the user named with --language."""
        if (code := language_code(name)) in self.language_ids:
            return code
        if len(self.language_ids) == 1:
            raise UserError(
                f"--language is {name!r}, and this model knows only {min(self.language_ids)}. Use "
                "a multilingual one, such as openai/whisper-small."
            )
        known = [each for each, its_code in CODES.items() if its_code in self.language_ids]
        guess = "".join(
            f"Did you mean {n}? " for n in difflib.get_close_matches(code, known, 1, 0.7)
        )
        raise UserError(
            f"--language is {name!r}, which this model does not know. {guess}Use one of: "
            f"{' '.join(sorted(self.language_ids))}. To fine-tune on another language, name the "
            "closest of these."
        )

    def for_languages(self, languages: Sequence[str]) -> Self:
        other = copy.copy(self)
        other.languages = tuple(dict.fromkeys(languages))
        return other

    def in_language(self, language: str | None) -> Self:
        return self.for_languages([language]) if language else self
