"""`nunatak.Recognizer`: recordings of any length to text and timed words."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import Any, Self

import numpy as np

from nunatak.audio.channels import Channel
from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.audio.io import resample
from nunatak.audio.windows import Window, Windowing, array_sound, audio_files, file_sound
from nunatak.config import Settings, from_keywords
from nunatak.data.batching.plan import sorted_batches
from nunatak.data.workdir import WorkDir
from nunatak.decoding.choice import choose_methods, open_search
from nunatak.decoding.config import ChunkConfig, SearchFolders
from nunatak.decoding.ctc.searches import with_ctc_timing
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.model import Outputs, load_model
from nunatak.decoding.timing.seams import join_at_seams
from nunatak.decoding.timing.words import AlignedWord
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError, user_message
from nunatak.files import cache_folder
from nunatak.inference.transcribe.config import (
    DEFAULT_MODEL,
    PAUSE_SECONDS,
    WHOLE_SECONDS,
    WINDOW_SECONDS,
    RecognizerConfig,
    own_methods,
    recognizer_groups,
)
from nunatak.inference.transcribe.live_text import in_seconds
from nunatak.inference.transcribe.long_audio import Stitcher, cut_at_pauses, windowing_for
from nunatak.inference.transcribe.stream import LiveEngine, Stream
from nunatak.inference.transcribe.transcript import Partial, Transcript, Word
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint

Audio = Any  # a path, or samples in a numpy array or a tensor
_BATCHES_AHEAD = 4  # batches that are read at once, to sort by length and to search together


@dataclass
class _Recording:
    """A recording, or one of its channels, while it is decoded."""

    path: str | None
    stitcher: Stitcher
    channel: Channel = "mix"
    is_last_channel: bool = True
    error: str | None = None
    duration: float = 0.0
    is_read: bool = False
    lists: list[list[Hypothesis]] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    stream: Stream | None = None  # for a long recording that is decoded in chunks


class Recognizer:
    """Transcribes with a checkpoint. Options are the flags of `nunatak transcribe`.

    >>> recognizer = Recognizer("exp/best-valid-error.pt", method="ctc-beam-search", lm="lm.arpa")
    >>> recognizer.transcribe("talk.mp3").text

    `method` is a name, or a subclass of `nunatak.Method`. Bad options and bad audio raise
    `nunatak.UserError`.
    """

    def __init__(self, checkpoint: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        own = own_methods(options.get("method"), options.get("recipe"))
        groups = recognizer_groups(own)
        if options.get("method") in own:
            options["method"] = options["method"].name
        flags = from_keywords(groups, options)
        settings = Settings(groups, flags)
        methods, self._config = choose_methods(flags, flags, own), settings[RecognizerConfig]
        self._chunks = ChunkConfig.from_flags(flags)
        if methods[0].is_oracle:
            raise UserError(f"--method {methods[0].name} needs references. Use it in decode.py.")
        path = local_checkpoint(Path(checkpoint).expanduser())
        device = pick_device(Placement(), self._config.device)
        model = load_model(load_checkpoint(path), path, device, settings, self._config.recipe)
        work = WorkDir(path.resolve().parent.parent)  # The checkpoint may still lie in its exp/.
        folders = SearchFolders(lm=work.data / "lm", graphs=_graphs(work))
        self._model = model
        self._search = with_ctc_timing(open_search(model, methods, folders))
        self._windowing = windowing_for(self._search, self._config)
        # In chunks, a long recording needs no windows: it runs as a stream, and gets that text.
        self._streams_long_audio = False
        if model.is_chunked and not (self._config.window or self._config.overlap):
            with suppress(UserError):  # A search or a left context that cannot stream has windows.
                self._streams_long_audio = self._live.chunks.size == model.variant["chunk_size"]
        if self._streams_long_audio:
            self._windowing = Windowing(None, WINDOW_SECONDS, WINDOW_SECONDS, WHOLE_SECONDS)

    @property
    def has_word_times(self) -> bool:
        """False if the search has none, and the model has no CTC output for forced alignment."""
        return self._search.align is not None

    @functools.cached_property
    def _live(self) -> LiveEngine:
        batch_frames = round(self._config.max_duration * FRAMES_PER_SECOND)
        return LiveEngine(self._model, self._search, self._chunks, batch_frames)

    def stream(self, sample_rate: int = 16000, *, pause_seconds: float = PAUSE_SECONDS) -> Stream:
        """Open a stream of live audio. `pause_seconds` without a token end an utterance.

        >>> stream = recognizer.stream(sample_rate=16000)
        >>> stream.accept(samples).text
        >>> stream.finish()
        """
        if not 0 < pause_seconds <= 3600:
            raise UserError(f"pause_seconds is {pause_seconds}. Use above 0, and at most 3600.")
        return Stream(self._live, sample_rate, pause_seconds, self._config.wanted_channel)

    def step(self, streams: Iterable[Stream]) -> list[Partial]:
        """Decode in one batch what the streams were fed, and return their partial results."""
        return self._live.step(streams)

    def transcribe(self, audio: Audio, sample_rate: int | None = None) -> Transcript:
        """One file, or one array of samples at `sample_rate`."""
        if _is_path(audio) and os.path.isdir(audio):
            raise UserError(f"{audio} is a folder. Use transcribe_all.")
        [transcript] = self.transcribe_all([audio], sample_rate)
        if transcript.error:
            raise UserError(transcript.error)
        return transcript

    def transcribe_all(
        self, sources: Iterable[Audio], sample_rate: int | None = None, *, words: bool = True
    ) -> Iterator[Transcript]:
        """Files, folders and arrays, in batches and in order. A bad one has `error` set.

        `words=False` skips the forced alignment.
        """
        is_picked = self._config.channel is not None
        parts: dict[Channel, Transcript] = {}
        for recording in self._recordings(sources, sample_rate, words):
            parts[recording.channel] = self._transcript(recording)
            if recording.is_last_channel or recording.error:
                yield Transcript.of_channels(parts, is_picked=is_picked)
                parts = {}

    def _recordings(
        self, sources: Iterable[Audio], sample_rate: int | None, words: bool
    ) -> Iterator[_Recording]:
        """Yield each recording once all of it is recognised."""
        is_single = _is_path(sources) or hasattr(sources, "shape")
        chunk: list[tuple[_Recording, Window]] = []
        begun: list[_Recording] = []
        held, room = 0, _BATCHES_AHEAD * self._config.max_duration * self._model.sample_rate
        for recording, window in self._read([sources] if is_single else sources, sample_rate):
            if not begun or begun[-1] is not recording:
                begun.append(recording)
            if window is not None:
                chunk.append((recording, window))
                held += len(window.samples)
            size = self._config.batch_size
            is_full = len(chunk) >= _BATCHES_AHEAD * size if size else held >= room
            if is_full or (recording.stream and recording.is_read):
                self._recognize(chunk, words)
                chunk, held = [], 0
                while begun and begun[0].is_read:
                    yield begun.pop(0)
        self._recognize(chunk, words)
        yield from begun

    def close(self) -> None:
        """End the k2 process, if there is one."""
        self._search.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(
        self, sources: Iterable[Audio], sample_rate: int | None
    ) -> Iterator[tuple[_Recording, Window | None]]:
        for source in itertools.chain.from_iterable(map(expand, sources)):
            path = source if isinstance(source, str) else None
            recording = _Recording(path, Stitcher(self._search))
            try:
                with (
                    nullcontext(array_sound(source, sample_rate))
                    if path is None
                    else file_sound(path)
                ) as sound:
                    channels = sound.channels(self._config.wanted_channel)
                    for channel in channels:
                        is_last = channel == channels[-1]
                        recording = _Recording(path, Stitcher(self._search), channel, is_last)
                        windows = sound.windows(self._windowing, channel)
                        if self._search.find_seam is None and not self._streams_long_audio:
                            windows = cut_at_pauses(windows, self._windowing.step)
                        for window in windows:
                            yield recording, self._for_batch(recording, window)
            except (UserError, OSError) as error:
                recording.error, recording.is_read = user_message(error) or str(error), True
                yield recording, None

    def _for_batch(self, recording: _Recording, window: Window) -> Window | None:
        """The window at the model's rate, or None if the recording's stream has taken it."""
        recording.duration = window.start + len(window.samples) / window.sample_rate
        recording.is_read = window.is_last
        if self._streams_long_audio and (recording.stream or not window.is_last):
            if recording.stream is None:
                recording.stream = Stream(self._live, window.sample_rate, PAUSE_SECONDS, "mix")
            recording.stream.accept(window.samples)
            return None
        rate = self._model.sample_rate
        samples = resample(window.samples, window.sample_rate, rate)
        return window._replace(samples=samples, sample_rate=rate)

    def _batches(self, lengths: Sequence[int], per_second: float) -> Iterator[list[int]]:
        limit = round(self._config.max_duration * per_second)
        for request in sorted_batches(np.array(lengths), limit, self._config.batch_size):
            yield request.items.tolist()

    def _recognize(self, chunk: list[tuple[_Recording, Window]], words: bool) -> None:
        model, search = self._model, self._search
        chunk = [(recording, window) for recording, window in chunk if not recording.error]
        encoded: dict[int, Outputs] = {}
        for rows in self._batches([len(w.samples) for _, w in chunk], model.sample_rate):
            batch = model.batch([chunk[row][1].samples for row in rows])
            outputs = model.encode(batch, search.reads)
            encoded |= {row: outputs.slice(i) for i, row in enumerate(rows)}
        pieces = [
            (recording, *piece)
            for row, (recording, window) in enumerate(chunk)
            for piece in recording.stitcher.add(window, encoded[row])
            if piece[1].lengths[0]
        ]
        found: dict[int, tuple[list[Hypothesis], list[AlignedWord]]] = {}
        lengths = [int(outputs.lengths) for *_, outputs in pieces]
        for rows in self._batches(lengths, _BATCHES_AHEAD / search.frame_seconds):
            outputs = Outputs.join([pieces[row][2] for row in rows])
            lists = search(outputs)
            best = [found[0] for found in lists]
            aligned = search.align(outputs, best) if words and search.align else [[] for _ in lists]
            found |= zip(rows, zip(lists, aligned, strict=True), strict=True)
        for row, (recording, first, _) in enumerate(pieces):
            recording.lists.append(found[row][0][: search.method.nbest or 1])
            recording.words += (in_seconds(w, search.frame_seconds, first) for w in found[row][1])

    def _transcript(self, recording: _Recording) -> Transcript:
        if recording.error:
            return Transcript(recording.path, error=recording.error)
        if recording.stream:
            return replace(recording.stream.finish(), path=recording.path)
        best, duration = [found[0] for found in recording.lists], round(recording.duration, 3)

        def text(place: int, other: Hypothesis) -> str:
            hypotheses = [*best[:place], other, *best[place + 1 :]]
            return join_at_seams((h.text for h in hypotheses), self._model.tokenizer)

        # A runner-up of a long recording differs from the best text between two seams.
        changes = [(i, other) for i, found in enumerate(recording.lists) for other in found[1:]]
        changes.sort(key=lambda change: best[change[0]].score - change[1].score)
        languages = [hypothesis.language for hypothesis in best if hypothesis.language]
        changes.insert(0, (0, best[0]))
        return Transcript(
            path=recording.path,
            text=text(0, best[0]),
            duration=duration,
            words=tuple(word.ending_by(duration) for word in recording.words),
            nbest=tuple(text(*change) for change in changes[: self._search.method.nbest or 0]),
            language=mode(languages) if languages else None,
            has_word_times=self.has_word_times,
            fallback=any(hypothesis.fallback for hypothesis in best),
        )


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def expand(source: Audio) -> list[Audio]:
    """A folder's audio files, or else the source itself. Paths become strings."""
    if not _is_path(source):
        return [source]
    name = os.fspath(source)
    return (os.path.isdir(name) and audio_files(name)) or [name]


def _graphs(work: WorkDir) -> Path:
    with suppress(UserError):
        if os.access(work.lang_dir(), os.W_OK):
            return work.lang_dir()
    return cache_folder("graphs")
