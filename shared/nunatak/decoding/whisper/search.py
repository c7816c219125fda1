"""Whisper's search over utterances of any length, with its guards against loops and non-speech."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nunatak.decoding.hypothesis import Hypothesis, TimedToken
from nunatak.decoding.methods import WhisperGreedySearch
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Lists, Scales, Search
from nunatak.decoding.timing.seams import join_at_seams
from nunatak.decoding.timing.words import AlignedWord
from nunatak.decoding.whisper.non_speech import is_non_speech
from nunatak.decoding.whisper.segments import cut_at_pauses, halves, log_energy
from nunatak.decoding.whisper.times import timed_words
from nunatak.models.whisper.encoder import WholeWhisperEncoder
from nunatak.models.whisper.head import WhisperHead
from nunatak.models.whisper.search import Detected, Path, without_loops

logger = logging.getLogger(__name__)

# All in feature frames.
_SHORTEST_LIMIT = 500  # A model that was tuned on shorter clips still gets segments of this length.
_SHORTEST_RETRY = 300  # A shorter segment that loops is not cut again.
_ENCODED_FRAMES = {"cpu": 3000, "cuda": 100_000}  # in one pass, so that it fits a CPU's cache


@dataclass
class _Segment:
    """Up to 30 s of an utterance, and what was found in it."""

    row: int
    frames: range
    paths: list[Path] = field(default_factory=list)  # none if it holds no speech
    language: int = 0  # a token
    hidden: Tensor = field(default_factory=Tensor)  # (frames, dim), kept for the word times


class WhisperSearch(Search):
    """It runs the encoder itself, since a segment that loops is cut in two and encoded again."""

    reads, backend = ("features",), "whisper"
    pooled_utterances = 64  # A decoder step reads all the weights, however few rows it has.
    window_seconds = 120.0

    def __init__(
        self, model: AcousticModel, method: WhisperGreedySearch, beam_size: int = 1
    ) -> None:
        super().__init__(model, method)
        head, encoder = model.heads["whisper"], model.task.model.encoder
        assert isinstance(head, WhisperHead) and isinstance(encoder, WholeWhisperEncoder)
        self._searcher, self._encoder, self._beam_size = head.searcher, encoder, beam_size
        tokenizer, trained = self._searcher.tokenizer, int(encoder.trained_frames)
        # A model that was tuned on short clips stops early in long ones.
        self._max_frames = max(trained or encoder.max_input_frames, _SHORTEST_LIMIT)
        # Tuning teaches a model the punctuation and tags of its labels.
        self._suppressed = () if trained else self._searcher.decoder.suppressed
        codes = tokenizer.languages
        if method.language:
            is_auto = method.language.lower() == "auto"
            codes = () if is_auto else (tokenizer.known_language(method.language),)
        self._languages = [tokenizer.language_ids[code] for code in codes]
        self._codes = {token: code for code, token in tokenizer.language_ids.items()}
        self._may_warn = len(codes) == 1 and not trained
        self._last: tuple[Outputs | None, list[_Segment]] = None, []
        self.align = self._align

    @torch.inference_mode()
    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        energies, self._last = _energies(outputs), (None, [])
        waiting = [
            _Segment(row, frames)
            for row, energy in enumerate(energies)
            for frames in cut_at_pauses(energy, self._max_frames)
        ]
        done: list[_Segment] = []
        while waiting:
            searched, waiting = waiting, []
            for batch in self._batches(searched):
                with self.model.precision.autocast(self.model.device):
                    self._search(batch, outputs["features"], energies)
            for segment in searched:
                if not segment.paths or segment.paths[0].is_whole:
                    done.append(segment)
                elif len(segment.frames) < _SHORTEST_RETRY:
                    done.append(replace(segment, paths=_salvaged(segment.paths[0])))
                else:  # Words that were really repeated come out right in shorter segments.
                    parts = halves(energies[segment.row], segment.frames)
                    waiting += (_Segment(segment.row, frames) for frames in parts)
        done = sorted((s for s in done if s.paths), key=lambda s: (s.row, s.frames.start))
        self._last = outputs, done
        by_row = {row: list(own) for row, own in groupby(done, lambda segment: segment.row)}
        return [self._hypotheses(by_row.get(row, [])) for row in range(len(energies))]

    def _batches(self, segments: Sequence[_Segment]) -> Iterator[list[_Segment]]:
        rest = sorted(segments, key=lambda segment: -len(segment.frames))
        while rest:
            frames = self._encoder.output_lengths(len(rest[0].frames))
            size = self._searcher.rows_that_fit(frames, self.model.device)
            yield rest[:size]
            rest = rest[size:]

    def _encode(self, segments: Sequence[_Segment], features: Tensor) -> None:
        """`segments` are sorted, the longest first."""
        while segments:
            size = max(1, _ENCODED_FRAMES[features.device.type] // len(segments[0].frames))
            batch, segments = segments[:size], segments[size:]
            rows = [features[s.row, s.frames.start : s.frames.stop] for s in batch]
            lengths = torch.tensor([len(row) for row in rows], device=features.device)
            hidden, _ = self._encoder(pad_sequence(rows, batch_first=True), lengths)
            for segment, own in zip(batch, hidden, strict=True):
                segment.hidden = own[: self._encoder.output_lengths(len(segment.frames))]

    def _search(
        self, segments: Sequence[_Segment], features: Tensor, energies: Sequence[np.ndarray]
    ) -> None:
        self._encode(segments, features)
        searcher, encoded = self._searcher, [segment.hidden for segment in segments]
        lengths = torch.tensor([len(each) for each in encoded])
        cache = searcher.start(pad_sequence(encoded, batch_first=True), lengths)
        detected = searcher.detect(cache)
        languages, frames = detected.best(self._languages), [len(s.frames) // 2 for s in segments]
        lists = searcher.search(cache, languages, frames, self._beam_size, self._suppressed)
        found = zip(segments, lists, languages.tolist(), detected.no_speech.tolist(), strict=True)
        for segment, paths, language, no_speech in found:
            segment.language = language
            energy = energies[segment.row][segment.frames.start : segment.frames.stop]
            text = searcher.tokenizer.decode(paths[0].tokens)
            segment.paths = [] if is_non_speech(paths[0], text, no_speech, energy) else paths
        if self._may_warn:
            self._check_language(segments, detected)

    def _check_language(self, segments: Sequence[_Segment], detected: Detected) -> None:
        """Told a wrong language, Whisper translates. Its detection is unsure on short clips."""
        probabilities = detected.languages.amax(dim=1).tolist()
        for segment, found, sureness in zip(
            segments, detected.best().tolist(), probabilities, strict=True
        ):
            is_clear = segment.paths and sureness > 0.95 and len(segment.frames) > _SHORTEST_RETRY
            if self._may_warn and is_clear and found != segment.language:
                self._may_warn = False
                logger.warning(
                    f"The language is set to {self._codes[segment.language]}, but some of the "
                    f"speech sounds like {self._codes[found]}, and may come out translated. "
                    "--language auto detects it."
                )

    def _hypotheses(self, segments: Sequence[_Segment]) -> list[Hypothesis]:
        """Each runner-up differs from the best in one segment."""
        if not segments:
            told = self._codes[self._languages[0]] if len(self._languages) == 1 else None
            return [Hypothesis("", (), language=told)]
        tokenizer, best = self.model.tokenizer, [segment.paths[0] for segment in segments]
        weights = Counter[int]()
        for segment in segments:
            weights[segment.language] += len(segment.frames)

        def hypothesis(place: int, other: Path) -> Hypothesis:
            paths = [*best[:place], other, *best[place + 1 :]]
            # Until `align` has run, a token's time is its whole segment.
            timed = [
                TimedToken(token, segment.frames.start, segment.frames.stop, 0.0)
                for segment, path in zip(segments, paths, strict=True)
                for token in path.tokens
            ]
            # Paths rank by their mean. At the best one's length, that is in nats for a rescorer.
            scores = (
                p.mean_log_prob * (len(b.tokens) + 1) for p, b in zip(paths, best, strict=True)
            )
            return Hypothesis(
                text=join_at_seams((tokenizer.decode(path.tokens) for path in paths), tokenizer),
                tokens=tuple(each.token for each in timed),
                score=sum(scores),
                am_score=sum(path.log_prob for path in paths),
                timed=tuple(timed),
                language=self._codes[weights.most_common(1)[0][0]],
            )

        others = [hypothesis(i, path) for i, s in enumerate(segments) for path in s.paths[1:]]
        others.sort(key=lambda each: -each.score)
        return [hypothesis(0, best[0]), *others[: self._beam_size - 1]]

    @torch.inference_mode()
    def _align(self, outputs: Outputs, best: Sequence[Hypothesis]) -> list[list[AlignedWord]]:
        if self._last[0] is not outputs:
            self.search(outputs, self.scales)
        energies, words = _energies(outputs), [list[AlignedWord]() for _ in best]
        for segment in self._last[1]:
            row, first = segment.row, segment.frames.start
            if tokens := [each.token for each in best[row].timed if each.start == first]:
                energy = energies[row][first : segment.frames.stop]
                with self.model.precision.autocast(self.model.device):
                    found = timed_words(
                        self._searcher, segment.hidden, segment.language, tokens, energy
                    )
                words[row] += (replace(w, start=first + w.start, end=first + w.end) for w in found)
        return words


def _energies(outputs: Outputs) -> list[np.ndarray]:
    rows = zip(outputs["features"], outputs.lengths.tolist(), strict=True)
    return [log_energy(features[:length]) for features, length in rows]


def _salvaged(path: Path) -> list[Path]:
    """What is left of a short segment's text without its loops. Endless other text is noise."""
    tokens = tuple(without_loops(path.tokens))
    return [Path(tokens, path.log_prob)] if tokens != path.tokens else []
