"""Synthetic speech from eSpeak NG, for corpora that need no download."""

import ctypes
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from nunatak.data.audio import resample
from nunatak.errors import UserError
from nunatak.logs import progress_bar

VOICES = ("m1", "m3", "m7", "f1", "f2", "f4")
PART_SIZES = {"train": 1500, "dev": 100, "test": 150}  # sentences
SENTENCE_WORDS = (3, 6)
NOISE_LEVEL = 1e-3  # no microphone gives digital silence
_SYNCHRONOUS, _DO_NOT_EXIT, _UTF8, _RATE, _PITCH = 2, 0x8000, 1, 1, 3
_Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p
)


class DemoUtterance(NamedTuple):
    part: str  # train, dev or test
    speaker: int  # from 1; each part has numbers of its own, though the voices are shared
    number: int  # within the part
    words: tuple[str, ...]
    samples: np.ndarray
    sample_rate: int

    def save(self, path: Path, **format: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, self.samples, self.sample_rate, **format)


class Synthesizer:
    def __init__(self) -> None:
        import espeakng_loader

        self._library = ctypes.CDLL(espeakng_loader.get_library_path())
        data = espeakng_loader.get_data_path()
        self._rate = self._library.espeak_Initialize(_SYNCHRONOUS, 0, data.encode(), _DO_NOT_EXIT)
        self._chunks: list[np.ndarray] = []
        self._callback = _Callback(self._collect)  # must outlive the library's use of it
        self._library.espeak_SetSynthCallback(self._callback)
        self._library.espeak_ng_SetRandSeed(ctypes.c_long(1))
        self._data = data

    def _collect(self, samples: Any, count: int, _events: Any) -> int:
        if count > 0:
            self._chunks.append(np.ctypeslib.as_array(samples, (count,)).copy())
        return 0

    def speak(
        self, text: str, voice: str, words_per_minute: int, pitch: int, sample_rate: int
    ) -> np.ndarray:
        """`voice` is a language with an optional variant, as `en-us+f2`. `pitch` is 0 to 100."""
        if self._rate <= 0 or self._library.espeak_SetVoiceByName(voice.encode()):
            raise UserError(
                f"eSpeak NG cannot load the voice {voice} from {self._data}. Reinstall "
                "espeakng-loader, in a folder with a shorter path if this one is long."
            )
        self._library.espeak_SetParameter(_RATE, words_per_minute, 0)
        self._library.espeak_SetParameter(_PITCH, pitch, 0)
        self._chunks.clear()
        data = text.encode()
        size = ctypes.c_size_t(len(data) + 1)
        self._library.espeak_Synth(data, size, 0, 1, 0, _UTF8, None, None)
        samples = np.concatenate(self._chunks).astype(np.float32) / 32768
        return resample(samples, self._rate, sample_rate)


def demo_utterances(
    language: str,
    vocabulary: Sequence[str],
    *,
    separator: str = " ",
    sample_rate: int = 16000,
    sizes: Mapping[str, int] = PART_SIZES,
) -> Iterator[DemoUtterance]:
    """Spoken sentences of words in free order. No sentence occurs twice, in any part."""
    choose, noise = random.Random(0), np.random.default_rng(0)
    synthesizer = Synthesizer()
    seen: set[tuple[str, ...]] = {()}
    with progress_bar("speaking", sum(sizes.values()), " sentences") as bar:
        for part_number, (part, size) in enumerate(sizes.items()):
            for number in range(size):
                words: tuple[str, ...] = ()
                while words in seen:
                    words = tuple(choose.choices(vocabulary, k=choose.randint(*SENTENCE_WORDS)))
                seen.add(words)
                voice = number % len(VOICES)
                speech = synthesizer.speak(
                    separator.join(words).lower(),  # it would spell out words in capitals
                    f"{language}+{VOICES[voice]}",
                    choose.randint(150, 190),
                    choose.randint(40, 60),
                    sample_rate,
                )
                pauses = [round(choose.uniform(0.02, 0.15) * sample_rate) for _ in range(2)]
                samples = np.pad(speech * choose.uniform(0.4, 0.9), pauses)
                samples += NOISE_LEVEL * noise.standard_normal(len(samples), dtype=np.float32)
                speaker = part_number * len(VOICES) + voice + 1
                yield DemoUtterance(part, speaker, number, words, samples, sample_rate)
                bar.update()


def append_line(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")
