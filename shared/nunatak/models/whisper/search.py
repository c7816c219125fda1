"""Batched beam search through Whisper's decoder. A beam of one is greedy search."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nunatak.models.whisper.decoder import Cache, WhisperDecoder
from nunatak.models.whisper.padding import FRAMES, key_bias
from nunatak.text.tokenizer import WORD_START
from nunatak.text.tokenizer.whisper import WhisperTokenizer

_CACHE_BYTES = {"cpu": 1e9, "cuda": 4e9}  # for the keys and values of the encoder's output
_REPEATS = re.compile(r"(?=((.+?)\2{2,}))", re.DOTALL)
_LOOP_TOKENS = 16  # Three or more repeats in a row are a loop if they span this many tokens.
_CHECK_PERIOD = 8  # steps between the checks for a loop
_SPARE_TOKENS = 16  # beyond one for each 20 ms, which the densest scripts come close to


def _loop(tokens: Sequence[int]) -> re.Match[str] | None:
    found = _REPEATS.finditer("".join(map(chr, tokens)))
    return next((match for match in found if len(match[1]) >= _LOOP_TOKENS), None)


def without_loops(tokens: Sequence[int]) -> list[int]:
    """The tokens, with each loop reduced to its first round."""
    tokens = list(tokens)
    while loop := _loop(tokens):
        del tokens[loop.end(2) : loop.end(1)]
    return tokens


class Path(NamedTuple):
    """A hypothesis."""

    tokens: tuple[int, ...]
    log_prob: float  # with that of the end token
    is_whole: bool = True  # False if it loops, or is cut off at the limit on tokens

    @property
    def mean_log_prob(self) -> float:
        return self.log_prob / (len(self.tokens) + 1)


class Detected(NamedTuple):
    """What the decoder makes of each utterance before any text."""

    language_ids: Tensor  # (languages,)
    languages: Tensor  # (rows, languages), probabilities
    no_speech: Tensor  # (rows,), a probability

    def best(self, among: Sequence[int] = ()) -> Tensor:
        """Each row's likeliest language token, of all or of `among`."""
        scores = self.languages
        if among:
            allowed = torch.isin(self.language_ids, self.language_ids.new_tensor(among))
            scores = scores.masked_fill(~allowed, -1)
        return self.language_ids[scores.argmax(dim=1)]


class Searcher:
    """Runs a decoder on the encoder's output for some utterances. Use it without gradients."""

    def __init__(self, decoder: WhisperDecoder, tokenizer: WhisperTokenizer) -> None:
        self.decoder, self.tokenizer = decoder, tokenizer

    def rows_that_fit(self, frames: int, device: torch.device) -> int:
        """How many utterances of `frames` encoder frames to search at once."""
        values = 2 * len(self.decoder.layers) * frames * self.decoder.embed_tokens.embedding_dim
        return max(1, int(_CACHE_BYTES[device.type] / (4 * values)))

    def prompt(self, languages: Tensor, is_timed: Tensor | bool = False) -> Tensor:
        """The (rows, prompt length) first tokens. A timed row ends with <|0.00|>."""
        tokenizer, zeros = self.tokenizer, torch.zeros_like(languages)
        task = [languages, zeros + tokenizer.transcribe_id] if tokenizer.is_multilingual else []
        last = zeros + tokenizer.no_timestamps_id + is_timed
        return torch.stack([zeros + tokenizer.sos_id, *task, last], dim=1)

    def start(self, hidden: Tensor, lengths: Tensor) -> Cache:
        """`lengths` are the encoder's output lengths, on the CPU."""
        is_padded = bool((lengths == FRAMES).all())  # Attention is faster without a mask.
        bias = None if is_padded else key_bias(lengths.to(hidden.device), hidden.size(1))
        return self.decoder.start(hidden, bias)

    def detect(self, cache: Cache) -> Detected:
        tokenizer, keys = self.tokenizer, cache.layers[0].memory[0]
        first = torch.full((len(keys), 1), tokenizer.sos_id, device=keys.device)
        logits = self.decoder.logits(self.decoder.step(first, cache.fresh())[:, 0]).float()
        ids = torch.tensor([*tokenizer.language_ids.values()], device=keys.device)
        no_speech = logits.softmax(dim=1)[:, tokenizer.no_speech_id]
        return Detected(ids, logits[:, ids].softmax(dim=1), no_speech)

    def log_probs(self, states: Tensor) -> Tensor:
        """Over the text tokens and the end token, which follows them."""
        logits = self.decoder.logits(states)[..., : self.tokenizer.eos_id + 1]
        return logits.float().log_softmax(dim=-1)

    def search(
        self,
        cache: Cache,
        languages: Tensor,
        frames: Sequence[int],
        beam_size: int,
        suppressed: Sequence[int] = (),
    ) -> list[list[Path]]:
        """Each utterance's hypotheses, ranked by log-probability per token. It uses up `cache`.

        `frames` is the length of each one's speech, in encoder frames.
        """
        decoder, tokenizer, device = self.decoder, self.tokenizer, languages.device
        tokens = self.prompt(languages)
        room = decoder.max_tokens - tokens.size(1)
        beams = [_Beam(beam_size, min(room, count + _SPARE_TOKENS)) for count in frames]
        # The text may not be empty. Silence is recognised by other means.
        never_first = [tokenizer.find(WORD_START), tokenizer.eos_id]
        banned, running = torch.tensor([*suppressed, *never_first], device=device), beams
        while running:
            log_probs = self.log_probs(decoder.step(tokens, cache)[:, -1])
            # With one to spare, a beam stays full when the end token is among the best.
            best = log_probs.index_fill_(1, banned, -math.inf).topk(beam_size + 1, dim=1)
            scores, ids, banned = (
                best.values.tolist(),
                best.indices.tolist(),
                banned[: len(suppressed)],
            )
            width = len(ids) // len(running)
            sources = []
            for number, beam in enumerate(running):
                own = slice(number * width, (number + 1) * width)
                parents = beam.extend(scores[own], ids[own], tokenizer.eos_id)
                sources.append([own.start + parent for parent in parents])
            # Dropping an utterance copies the others' keys and values, so the ended ones wait.
            kept = [number for number, beam in enumerate(running) if not beam.has_ended]
            if not kept:
                break
            if drops := len(kept) <= 0.75 * len(running):
                running, sources = [running[i] for i in kept], [sources[i] for i in kept]
            if drops or beam_size > 1:
                rows = torch.tensor(sources, device=device).flatten()
                cache.select(rows, torch.tensor(kept, device=device) if drops else None)
            last = [[path.tokens[-1]] for beam in running for path in beam.live]
            tokens = torch.tensor(last, device=device)
        return [beam.results() for beam in beams]


class _Beam:
    """One utterance's hypotheses. It ends when `size` have, or when the best one goes wrong."""

    def __init__(self, size: int, max_tokens: int) -> None:
        self._size, self._max_tokens = size, max_tokens
        self.live, self.has_ended = [Path((), 0.0)], False
        self._ended: list[Path] = []

    def extend(self, scores: list[list[float]], ids: list[list[int]], end: int) -> list[int]:
        """Take each live hypothesis's best next tokens, and return the new ones' parents."""
        if self.has_ended:
            return list(range(self._size))
        candidates = [
            (path.log_prob + score, parent, token)
            for parent, path in enumerate(self.live)
            for score, token in zip(scores[parent], ids[parent], strict=True)
        ]
        live, parents = [], []
        for log_prob, parent, token in sorted(candidates, key=lambda each: -each[0]):
            if token == end:
                self._ended.append(Path(self.live[parent].tokens, log_prob))
                continue
            live.append(Path((*self.live[parent].tokens, token), log_prob))
            parents.append(parent)
            if len(live) == self._size:
                break
        self.live, best = live, live[0].tokens
        self.has_ended = len(self._ended) >= self._size
        is_due = len(best) % _CHECK_PERIOD == 0
        if not self.has_ended and (len(best) >= self._max_tokens or (is_due and _loop(best))):
            self._ended, self.has_ended = [live[0]._replace(is_whole=False)], True
        return parents

    def results(self) -> list[Path]:
        best, *others = sorted(self._ended, key=lambda path: -path.mean_log_prob)[: self._size]
        if _loop(best.tokens):
            return [best._replace(is_whole=False)]
        return [best, *(path for path in others if not _loop(path.tokens))]
