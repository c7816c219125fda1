"""icefall's decoding methods, on whichever back end is at hand."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import kaldialign
import torch
from torch import Tensor

from nunatak.decoding.ctc.greedy import GreedySearch
from nunatak.decoding.graph import build
from nunatak.decoding.graph.fst import read_fst
from nunatak.decoding.graph.k2_backend import INSTALL_K2, K2, find_k2, k2_arcs
from nunatak.decoding.graph.kaldi_backend import KaldiBackend
from nunatak.decoding.graph.options import GraphOptions, ScoredPath
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.errors import UserError
from nunatak.text.tokenizer import Tokenizer

GRAPH_METHODS = (
    "ctc-decoding",
    "1best",
    "nbest",
    "nbest-rescoring",
    "whole-lattice-rescoring",
    "nbest-oracle",
)
_RESCORED = {"nbest-rescoring": "paths", "whole-lattice-rescoring": "lattice"}
_LOG_ZERO = -1e4  # k2 subtracts scores, which makes NaN of infinities

_FindPaths = Callable[[Tensor, list[int], GraphOptions], list[list[ScoredPath]]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GraphSearch:
    """A `Search`, made by `open_graph_search`. The n-best methods return their whole list."""

    method: str
    backend: str  # "k2", "k2 subprocess", "kaldi-decoder" or "greedy"
    options: GraphOptions
    _tokenizer: Tokenizer
    _find_paths: _FindPaths | None = None
    _spell: Callable[[list[int]], list[int]] = list  # a path's labels to tokens
    _k2: K2 | None = None

    def with_lm_scale(self, lm_scale: float) -> "GraphSearch":
        """A search that shares this one's graph and k2 process, so it costs nothing to make."""
        return replace(self, options=replace(self.options, lm_scale=lm_scale))

    def close(self) -> None:
        """End the k2 process, for this search and its copies. Dropping them all does the same."""
        if self._k2 is not None:
            self._k2.close()

    def __call__(
        self, log_probs: Tensor, lengths: Tensor, references: Sequence[str] | None = None
    ) -> list[list[Hypothesis]]:
        """`references` is for nbest-oracle, which puts the hypothesis nearest to each first."""
        if self.method == "nbest-oracle" and references is None:
            raise UserError("--method nbest-oracle needs reference transcripts. Use nbest.")
        greedy = GreedySearch(self._tokenizer)
        if self._find_paths is None:
            return greedy(log_probs, lengths)
        rows = _searchable_rows(log_probs, lengths)
        found = {}
        if rows:
            scores = log_probs.detach()[rows].float().nan_to_num_(_LOG_ZERO).clamp_(min=_LOG_ZERO)
            paths = self._find_paths(scores, lengths[rows].tolist(), self.options)
            found = dict(zip(rows, paths, strict=True))
        results = []
        for row in range(len(lengths)):
            hypotheses = self._hypotheses(found.get(row, []))
            if not hypotheses:
                [[best]] = greedy(log_probs[row : row + 1], lengths[row : row + 1])
                hypotheses = [replace(best, fallback=True)]
            if self.method == "nbest-oracle" and references is not None:
                hypotheses.sort(key=partial(self._errors, references[row]))
            results.append(hypotheses)
        return results

    def _hypotheses(self, paths: list[ScoredPath]) -> list[Hypothesis]:
        """Best first. Unspaced text can be cut into words in many ways; the best cut stays."""
        scale = self.options.lm_scale
        by_tokens: dict[tuple[int, ...], Hypothesis] = {}
        for labels, am, lm in sorted(paths, key=lambda path: -(path[1] + scale * path[2])):
            tokens = tuple(self._spell(labels))
            text = self._tokenizer.decode(tokens)
            by_tokens.setdefault(tokens, Hypothesis(text, tokens, am + scale * lm, am, lm))
        return list(by_tokens.values())

    def _errors(self, reference: str, hypothesis: Hypothesis) -> int:
        words = [text.split() for text in (reference, hypothesis.text)]
        units = words if self._tokenizer.has_words else [list("".join(w)) for w in words]
        return kaldialign.edit_distance(*units)["total"] if units[0] else len(units[1])


def _searchable_rows(log_probs: Tensor, lengths: Tensor) -> list[int]:
    """The back ends crash on an utterance with no frames, or with NaN from a broken model."""
    is_real = torch.arange(log_probs.size(1)) < lengths[:, None]
    is_broken = is_real & ~log_probs.amax(dim=2).isfinite().cpu()
    return ((lengths > 0) & ~is_broken.any(dim=1)).nonzero().flatten().tolist()


def open_graph_search(
    method: str,
    tokenizer: Tokenizer,
    *,
    cache_dir: Path,
    arpa: Path | None = None,
    rescoring_arpa: Path | None = None,
    k2_python: Path | None = None,
    options: GraphOptions | None = None,
) -> GraphSearch:
    """Pick the back end, and load the graphs from `cache_dir`, building those that it lacks.

    k2 runs under `k2_python`, or else in this process if it imports. With neither, `1best`
    runs on kaldi-decoder and `ctc-decoding` is greedy search.
    """
    if method not in GRAPH_METHODS:
        raise UserError(f"--method {method} is unknown. Use one of {', '.join(GRAPH_METHODS)}.")
    options = options or GraphOptions()
    k2 = find_k2(k2_python)
    if method == "ctc-decoding":
        if k2 is None:
            return GraphSearch(method, "greedy", options, tokenizer)
        return GraphSearch(method, k2.name, options, tokenizer, partial(_k2_topology, k2), _k2=k2)
    if k2 is None and method != "1best":
        raise UserError(f"--method {method} needs k2, which does not import here. {INSTALL_K2}")
    if arpa is None:
        raise UserError(f"--method {method} needs a language model. Pass --lm, or run stage 2.")

    folder = build.cached_graph(tokenizer, arpa, cache_dir)
    vocabulary = build.read_vocabulary(folder)
    spell = _speller(vocabulary, tokenizer)
    hlg = read_fst(
        folder / build.HLG_FILE,
        inputs=range(1, tokenizer.vocab_size + 1),
        outputs=range(len(vocabulary.words)),
    )
    if k2 is None:
        kaldi = KaldiBackend(folder / build.HLG_FILE)
        return GraphSearch(method, "kaldi-decoder", options, tokenizer, kaldi, spell)
    arcs, words = k2_arcs(hlg, label_shift=-1)
    k2.call("set_graph", arcs=arcs, words=words)
    if method in _RESCORED:
        _set_second_lm(k2, tokenizer, vocabulary, rescoring_arpa or arpa, cache_dir)
    find_paths = partial(_k2_graph, k2, method)
    return GraphSearch(method, k2.name, options, tokenizer, find_paths, spell, k2)


def _speller(vocabulary: build.Vocabulary, tokenizer: Tokenizer) -> Callable[..., list[int]]:
    words = vocabulary.words
    if vocabulary.over_tokens:
        token_ids = {symbol: i for i, symbol in enumerate(tokenizer.symbols)}
        return lambda labels: [token_ids[words[label]] for label in labels]
    return lambda labels: tokenizer.encode(" ".join(words[label] for label in labels))


def _set_second_lm(
    k2: K2, tokenizer: Tokenizer, first: build.Vocabulary, arpa: Path, cache_dir: Path
) -> None:
    folder = build.cached_grammar(tokenizer, arpa, cache_dir)
    second = build.read_vocabulary(folder)
    if second.over_tokens != first.over_tokens:
        units = ("tokens", "words") if second.over_tokens else ("words", "tokens")
        raise UserError(
            f"{arpa}: this model is over {units[0]}, so it cannot rescore a graph over "
            f"{units[1]}. Give two models with the same units."
        )
    labels, unknown = {word: i for i, word in enumerate(second.words)}, len(second.words)
    if missing := [word for word in first.words if word not in labels]:
        logger.warning(
            "%s lacks %d of the graph's %d words, such as %s, and scores them as unknown.",
            *(arpa, len(missing), len(first.words) - 1, ", ".join(missing[:5])),
        )
    known = range(unknown + 1)
    arcs, _ = k2_arcs(read_fst(folder / build.GRAMMAR_FILE, inputs=known, outputs=known), 0)
    words = torch.tensor([labels.get(word, unknown) for word in first.words], dtype=torch.int32)
    k2.call("set_second_lm", arcs=arcs, words=words)


def _k2_topology(
    k2: K2, log_probs: Tensor, lengths: list[int], _: GraphOptions
) -> list[list[ScoredPath]]:
    device = str(log_probs.device)
    return k2.call("search_topology", log_probs=log_probs, lengths=lengths, device=device)


def _k2_graph(
    k2: K2, method: str, log_probs: Tensor, lengths: list[int], options: GraphOptions
) -> list[list[ScoredPath]]:
    pruning = ("search_beam", "output_beam", "min_active_states", "max_active_states")
    return k2.call(
        "search_graph",
        log_probs=log_probs,
        lengths=lengths,
        device=str(log_probs.device),
        lm_scale=options.lm_scale,
        pruning={name: getattr(options, name) for name in pruning},
        num_paths=options.num_paths if method.startswith("nbest") else 0,
        nbest_scale=options.nbest_scale,
        rescore=_RESCORED.get(method),
    )
