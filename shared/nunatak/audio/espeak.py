"""Calls eSpeak NG, for synthetic speech and for phonemes."""

import ctypes
from typing import Any

import numpy as np

from nunatak.audio.io import resample
from nunatak.errors import UserError

# Constants of eSpeak NG's speak_lib.h.
_SYNCHRONOUS = 2
_DO_NOT_EXIT = 0x8000
_UTF8 = 1
_IPA = 2
_RATE, _PITCH, _WORD_GAP = 1, 3, 7
_Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p
)


class Synthesizer:
    """The eSpeak NG library, which turns text into samples or into phonemes."""

    def __init__(self) -> None:
        import espeakng_loader

        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        data = espeakng_loader.get_data_path()
        self._rate = self._library.espeak_Initialize(_SYNCHRONOUS, 0, data.encode(), _DO_NOT_EXIT)
        self._chunks: list[np.ndarray] = []
        self._callback = _Callback(self._collect)  # It must outlive the library's use of it.
        self._library.espeak_SetSynthCallback(self._callback)
        self._library.espeak_ng_SetRandSeed(ctypes.c_long(1))
        self._library.espeak_TextToPhonemes.restype = ctypes.c_char_p
        self._data = data

    def _collect(self, samples: Any, count: int, _events: Any) -> int:
        if count > 0:
            self._chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        return 0

    def _set_voice(self, voice: str) -> None:
        if self._rate <= 0 or self._library.espeak_SetVoiceByName(voice.encode()):
            raise UserError(
                f"eSpeak NG cannot load the voice {voice} from {self._data}. Reinstall "
                "espeakng-loader, in a folder with a shorter path if this one is long."
            )

    def speak(
        self,
        text: str,
        voice: str,
        words_per_minute: int,
        pitch: int,
        sample_rate: int,
        word_gap: int = 0,
    ) -> np.ndarray:
        """Return the spoken text as mono samples at `sample_rate`.

        `voice` is a language with an optional variant, such as `en-us+f2`. `pitch` is from 0 to
        100, and `word_gap` is in units of about 10 ms.
        """
        self._set_voice(voice)
        self._library.espeak_SetParameter(_RATE, words_per_minute, 0)
        self._library.espeak_SetParameter(_PITCH, pitch, 0)
        self._library.espeak_SetParameter(_WORD_GAP, word_gap, 0)
        self._chunks.clear()
        data = text.encode()
        size = ctypes.c_size_t(len(data) + 1)
        self._library.espeak_Synth(data, size, 0, 1, 0, _UTF8, None, None)
        samples = np.concatenate(self._chunks).astype(np.float32) / 32768
        return resample(samples, self._rate, sample_rate)

    def phonemes(self, text: str, voice: str) -> str:
        """Write the text in IPA, with stress marks and spaces between words, but no punctuation."""
        self._set_voice(voice)
        data, clauses = text.encode(), []
        rest = ctypes.c_char_p(data)  # Each call moves it past one clause.
        while rest.value:
            clauses.append(self._library.espeak_TextToPhonemes(ctypes.byref(rest), _UTF8, _IPA))
        return " ".join(b" ".join(filter(None, clauses)).decode().split())
