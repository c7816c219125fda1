"""icefall's modified_beam_search: at most one token a frame, with equal sequences merged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch

from nunatak.decoding.config import SearchFolders
from nunatak.decoding.fusion import load_fusion
from nunatak.decoding.hypothesis import Hypothesis, TimedToken
from nunatak.decoding.labels import check_nbest, search_device
from nunatak.decoding.lm.fixed_point import IMPOSSIBLE, ONE, Array, library, place
from nunatak.decoding.lm.scorers import make_scorers
from nunatak.decoding.methods import ModifiedBeamSearch
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Lists, Progress, Scales
from nunatak.decoding.transducer.base import TransducerSearch, timed_tokens
from nunatak.decoding.transducer.beams import AM, Beams
from nunatak.models.layers import length_mask
from nunatak.text.tokenizer import BLANK_ID

# In chunks, the beam is settled this often. A token is then final after one to two such periods.
SETTLING_SECONDS = 0.8
# A hypothesis offers more tokens than the beam holds, since a language model may reorder them.
_FEWEST_TOKENS, _MOST_TOKENS = 16, 128
_POOLED_HYPOTHESES = 1 << 12


@dataclass
class _Beam:
    """The beam of one stream. Its paths leave out the tokens that are settled."""

    fields: Array  # (fields, beam, 1)
    paths: dict[int, list[TimedToken]]  # Each place that is not empty has one.
    frames: int = 0
    settled_tokens: int = 0


class TransducerBeam(TransducerSearch):
    """A beam search with an optional n-gram model and hotwords, which ranks as CTC's does.

    Live text cannot wait for ever on a doubtful word, so a stream regularly drops the hypotheses
    that left the best one long ago. Decoding in chunks does the same, and gives the same text.
    """

    backend = "transducer beam search"

    def __init__(
        self, model: AcousticModel, method: ModifiedBeamSearch, folders: SearchFolders
    ) -> None:
        super().__init__(model, method)
        (self._size, self._nbest), self._length_norm = method.sizes(), method.length_norm
        check_nbest(self._nbest, self._size)
        self.pooled_utterances = _POOLED_HYPOTHESES // self._size
        self._lm, self._hotwords = load_fusion(self, method, folders.lm)
        self._device = search_device(self.transducer.output.weight)
        self._first_context = self.transducer.first_context(1, torch.device("cpu"))[0].tolist()
        self._settling_frames = round(SETTLING_SECONDS / model.frame_seconds)

    def _beams(self, scales: Scales) -> Beams:
        lm = self._lm
        scorers = make_scorers(
            lm, scales.get("lm_scale", 0), scales["length_bonus"], self._hotwords
        )
        return Beams(
            self._size,
            self._first_context,
            [scorer.on(self._device) for scorer in scorers],
            tokens_per_frame=min(max(self._size, _FEWEST_TOKENS), _MOST_TOKENS),
            tries_breaks=lm is not None and lm.needs_breaks,
        )

    @torch.inference_mode()
    def _search(
        self,
        beams: Beams,
        blank_penalty: float,
        fields: Array,
        outputs: Outputs,
        first_frames: Sequence[int] | None,
    ) -> tuple[Array, np.ndarray, np.ndarray, np.ndarray]:
        """Extend the beams by all frames. With each row's `first_frames`, settle them on the way.

        Return the new beams, and `_trace_back`'s results for them.
        """
        head = self.transducer
        frames = head.project_frames(outputs["hidden"].float())
        is_real = length_mask(outputs.lengths, frames.size(1)).T
        is_due = torch.zeros_like(is_real)
        if first_frames is not None:
            done = torch.arange(1, len(is_real) + 1)[:, None] + torch.tensor(first_frames)
            is_due = is_real & (done % self._settling_frames == 0)
        any_is_due, is_due = is_due.any(dim=1).tolist(), place(is_due, self._device)
        moves = []
        for number, is_heard in enumerate(is_real.to(frames.device)):
            contexts = torch.as_tensor(fields[beams.context]).flatten(1).T
            predicted = head.predict(contexts).unflatten(0, fields.shape[1:])
            log_probs = head.next_token(frames[:, number], predicted, blank_penalty)
            fields, move = beams.extend(fields, log_probs, is_heard)
            if any_is_due[number]:
                fields = beams.settle(fields, is_due[number])
            moves.append(library(fields).stack(move))
        return fields, *_trace_back(place(library(fields).stack(moves), None))

    def _ranked(self, scores: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[int, list[float]]]:
        """Yield one beam's places from the best, each with its three scores in nats."""
        keys = scores[:, 0]
        if self._length_norm:  # icefall counts the predictor's first context as tokens.
            keys = keys / (lengths + len(self._first_context))
        for slot in np.argsort(-keys, kind="stable").tolist():
            if scores[slot, 1] > IMPOSSIBLE // 2:
                yield slot, (scores[slot] / ONE).tolist()

    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        count = len(outputs.lengths)
        first_frames = [0] * count if self.model.is_chunked else None
        beams, penalty = self._beams(scales), scales["blank_penalty"]
        start = beams.start(count, self._device)
        fields, _, tokens, scores = self._search(beams, penalty, start, outputs, first_frames)
        lists = []
        for row, final in enumerate(beams.final_scores(fields)):
            found: dict[str, Hypothesis] = {}
            for slot, totals in self._ranked(final, (tokens[:, :, row] != BLANK_ID).sum(axis=0)):
                timed = timed_tokens(
                    tokens[:, slot, row], scores[:, slot, row], self.blank_id, first_frame=0
                )
                hypothesis = Hypothesis.from_timed(timed, self.model.tokenizer, *totals)
                found.setdefault(hypothesis.text, hypothesis)
                if len(found) == self._nbest:
                    break
            lists.append(list(found.values()))
        return lists

    def start(self) -> _Beam:
        return _Beam(self._beams(self.scales).start(1, self._device), paths={0: []})

    def advance(self, states: Sequence[_Beam], outputs: Outputs) -> list[Progress]:
        fields = library(states[0].fields).concatenate([state.fields for state in states], 2)
        first_frames = [state.frames for state in states]
        beams, penalty = self._beams(self.scales), self.scales["blank_penalty"]
        fields, origins, tokens, scores = self._search(
            beams, penalty, fields, outputs, first_frames
        )
        is_filled, progress = place(fields[AM] > IMPOSSIBLE // 2, None), []
        for row, (state, length) in enumerate(zip(states, outputs.lengths.tolist(), strict=True)):
            paths = {
                slot: state.paths[origins[slot, row]]
                + timed_tokens(
                    tokens[:, slot, row], scores[:, slot, row], self.blank_id, state.frames
                )
                for slot in np.flatnonzero(is_filled[:, row]).tolist()
            }
            columns = zip(*paths.values(), strict=False)
            settled = [same[0] for same in takewhile(lambda each: len(set(each)) == 1, columns)]
            state.settled_tokens += len(settled)
            state.paths = rests = {slot: path[len(settled) :] for slot, path in paths.items()}
            state.fields, state.frames = fields[:, :, row : row + 1] + 0, state.frames + length
            open_from = min(
                (rest[0].start for rest in rests.values() if rest), default=state.frames
            )
            progress.append(Progress(settled, rests[0], open_from))
        return progress

    def endings(self, state: _Beam) -> list[Sequence[TimedToken]]:
        [final] = self._beams(self.scales).final_scores(state.fields)
        lengths = np.array([len(state.paths.get(slot, ())) for slot in range(len(final))])
        return [
            state.paths[slot] for slot, _ in self._ranked(final, state.settled_tokens + lengths)
        ]


def _trace_back(moves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Follow each final hypothesis back through the moves, (frames, 3, beam, utterances).

    Return the place where it began, (beam, utterances), and the token or blank that it took in
    each frame and the log-probability of that, both (frames, beam, utterances).
    """
    frames, _, size, count = moves.shape
    taken, rows = np.empty((frames, 2, size, count), np.int64), np.arange(count)
    places = np.tile(np.arange(size)[:, None], count)
    for frame in reversed(range(frames)):
        move = moves[frame][:, places, rows]
        places, taken[frame] = move[0], move[1:]
    return places, taken[:, 0], taken[:, 1] / ONE
