"""icefall's modified_beam_search: at most one token a frame, with equal sequences merged."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nunatak.decoding.beam import FLOOR, MAX_BEAM_SIZE
from nunatak.decoding.beam.hypotheses import LINK, finish, trace_back
from nunatak.decoding.beam.scorers import Scorers, make_scorers
from nunatak.decoding.beam.transducer import Beams, Candidates, make_memory, start_beam, step
from nunatak.decoding.config import SearchFolders
from nunatak.decoding.fusion import load_fusion, load_neural
from nunatak.decoding.hypothesis import Hypothesis, TimedToken
from nunatak.decoding.methods import ModifiedBeamSearch
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Lists, Progress, Scales
from nunatak.decoding.transducer.base import TransducerSearch

if TYPE_CHECKING:
    from nunatak.decoding.neural.fusion import Slots

# In chunks, the beam is settled this often. A token is then final after one to two such periods.
SETTLING_SECONDS = 0.8
# A hypothesis offers more tokens than the beam holds, since a language model may reorder them.
_FEWEST_TOKENS, _MOST_TOKENS = 16, 128
_POOLED_HYPOTHESES = 1 << 12


@dataclass
class _Beam:
    """The beam of one utterance or stream. Its paths leave out the tokens that are settled."""

    arrays: tuple[np.ndarray, ...]  # its row of `beam.transducer.Beams`
    paths: list[list[TimedToken]] = field(default_factory=lambda: [[]])  # one for each hypothesis
    settled_tokens: int = 0

    @property
    def hypotheses(self) -> np.ndarray:
        return self.arrays[0][: self.arrays[-1]["size"]]

    @property
    def frames(self) -> int:
        return int(self.arrays[-1]["frames"])


class TransducerBeam(TransducerSearch):
    """A beam search with optional LMs and hotwords, which ranks as CTC's does.

    Live text cannot wait for ever on a doubtful word, so a stream regularly drops the hypotheses
    that left the best one long ago. Decoding in chunks does the same, and gives the same text.
    """

    backend = "transducer beam search"

    def __init__(
        self, model: AcousticModel, method: ModifiedBeamSearch, folders: SearchFolders
    ) -> None:
        super().__init__(model, method)
        (self._size, self._nbest), self._length_norm = method.sizes(), method.length_norm
        self.pooled_utterances = _POOLED_HYPOTHESES // self._size
        self._lm, self._hotwords = load_fusion(self, method, folders.lm)
        self._neural = load_neural(self, method)
        self._first_context = self.transducer.first_context(1, torch.device("cpu"))[0].tolist()
        self._settling_frames = round(SETTLING_SECONDS / model.frame_seconds)

    def _scorers(self, scales: Scales, slots: "Slots | None" = None) -> Scorers:
        weights = scales.get("lm_scale", 0), scales["length_bonus"]
        scorers = make_scorers(self._lm, self._hotwords, *weights, self.model.tokenizer.vocab_size)
        return scorers._replace(neural=slots.gains) if slots else scorers

    @property
    def _places(self) -> int:
        return min(2 * self._size, MAX_BEAM_SIZE) if self._hotwords else self._size

    def _start(self, count: int) -> list[_Beam]:
        arrays = start_beam(self._scorers(self.scales), self._places, self._first_context)
        return [_Beam(arrays) for _ in range(count)]

    @torch.inference_mode()
    def _advance(
        self,
        states: Sequence[_Beam],
        outputs: Outputs,
        scales: Scales,
        slots: "Slots | None" = None,
        *,
        settles: bool,
    ) -> None:
        """Each frame runs the joiner on the model's device, and then the beams on the CPU."""
        head, scorers, places = self.transducer, self._scorers(scales, slots), self._places
        frames, lengths = head.project_frames(outputs["hidden"].float()), outputs.lengths.numpy()
        text_ids = torch.tensor(self.model.tokenizer.text_ids, device=frames.device)
        offered = min(max(self._size, _FEWEST_TOKENS), _MOST_TOKENS, len(text_ids))
        memory = make_memory(self._size, places, len(self._first_context), offered)
        beams = Beams(*map(np.stack, zip(*(each.arrays for each in states), strict=True)))
        beams.hypotheses["link"], beams.counters["links"] = -1 - np.arange(places), 0
        links = np.empty((len(states), frames.size(1) * places), LINK)
        for frame in range(lengths.max()):
            contexts = torch.from_numpy(beams.contexts).to(frames.device)
            predicted = head.predict(contexts.flatten(0, 1)).unflatten(0, contexts.shape[:2])
            log_probs = head.next_token(frames[:, frame, None], predicted, scales["blank_penalty"])
            log_probs = log_probs.nan_to_num(FLOOR, 0).clamp_min(FLOOR)
            best = log_probs[..., text_ids].topk(offered)
            pruned = self._blanks(log_probs), best.values, text_ids[best.indices]
            candidates = Candidates(*(x.contiguous().cpu().numpy() for x in pruned))
            rows, period = np.flatnonzero(lengths > frame), self._settling_frames * settles
            step(scorers, beams, links, candidates, rows, period, memory)
            if slots:
                slots.read(beams.hypotheses, beams.counters["size"])
        path = np.empty(frames.size(1), LINK)
        for row, state in enumerate(states):
            state.arrays, paths = tuple(array[row].copy() for array in beams), []
            for last in state.hypotheses["link"].tolist():
                first, origin = trace_back(links[row], last, path)
                taken = path[first:].tolist()
                timed = [TimedToken(token, t, t + 1, math.exp(p)) for _, token, t, p in taken]
                paths.append(state.paths[origin] + timed)
            state.paths = paths

    def _blanks(self, log_probs: Tensor) -> Tensor:
        """As in icefall, <unk> counts as a blank."""
        tokenizer = self.model.tokenizer
        blanks = log_probs[..., tokenizer.blank_id]
        has_unknown = tokenizer.unk_id in tokenizer.special_ids
        return blanks.logaddexp(log_probs[..., tokenizer.unk_id]) if has_unknown else blanks

    def _ranked(
        self, state: _Beam, scales: Scales, slots: "Slots | None" = None
    ) -> Iterator[Hypothesis]:
        """Yield each path from the best, with its scores if it ends here."""
        finish(self._scorers(scales, slots), final := state.hypotheses.copy())
        keys = totals = final["am"] + final["bonus"]
        if self._length_norm:  # icefall counts the predictor's first context as tokens.
            before = state.settled_tokens + len(self._first_context)
            keys = totals / [before + len(path) for path in state.paths]
        scores = np.stack([totals, final["am"], final["lm_score"]], axis=1).tolist()
        for i in np.argsort(-keys, kind="stable").tolist():
            found = Hypothesis.from_timed(state.paths[i], self.model.tokenizer, *scores[i])
            yield replace(found, rescores=slots.scores(final[i]["neural_slot"])) if slots else found

    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        neural = self._neural.at(scales) if self._neural else None
        if neural is None:
            return self._search(outputs, scales, None)
        lists = []
        for rows in neural.groups(len(outputs.lengths), self._places, outputs["hidden"].size(1)):
            group = Outputs({"hidden": outputs["hidden"][rows]}, outputs.lengths[rows])
            lists += self._search(group, scales, neural.slots(len(group.lengths) * self._places))
        return lists

    def _search(self, outputs: Outputs, scales: Scales, slots: "Slots | None") -> Lists:
        states, lists = self._start(len(outputs.lengths)), []
        self._advance(states, outputs, scales, slots, settles=self.model.is_chunked)
        for state in states:
            found: dict[str, Hypothesis] = {}
            for hypothesis in self._ranked(state, scales, slots):
                found.setdefault(hypothesis.text, hypothesis)
                if len(found) == self._nbest:
                    break
            lists.append(list(found.values()))
        return lists

    def start(self) -> _Beam:
        return self._start(1)[0]

    def advance(self, states: Sequence[_Beam], outputs: Outputs) -> list[Progress]:
        self._advance(states, outputs, self.scales, settles=True)
        progress = []
        for state in states:
            columns = zip(*state.paths, strict=False)
            settled = [same[0] for same in takewhile(lambda each: len(set(each)) == 1, columns)]
            state.settled_tokens += len(settled)
            state.paths = rests = [path[len(settled) :] for path in state.paths]
            open_from = min((rest[0].start for rest in rests if rest), default=state.frames)
            progress.append(Progress(settled, rests[0], open_from))
        return progress

    def endings(self, state: _Beam) -> list[Sequence[TimedToken]]:
        return [list(each.timed) for each in self._ranked(state, self.scales)]
