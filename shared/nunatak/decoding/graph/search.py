"""icefall's decoding methods, on k2 or on kaldi-decoder."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from nunatak.decoding.ctc.greedy import GreedySearch
from nunatak.decoding.graph import build
from nunatak.decoding.graph.fst import read_fst
from nunatak.decoding.graph.k2_backend import INSTALL_K2, K2, find_k2, k2_arcs, k2_device
from nunatak.decoding.graph.kaldi_backend import KaldiBackend
from nunatak.decoding.graph.lexicon import require_blank_0
from nunatak.decoding.graph.options import GraphOptions, ScoredPath
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.methods import GRAPH_METHODS, K2Method, LmMethod, Nbest
from nunatak.errors import UserError
from nunatak.text.tokenizer import WORD_START, Tokenizer
from nunatak.text.words import is_script_break

_LOG_ZERO = -1e4  # k2 subtracts scores, which makes NaN of infinities.

_FindPaths = Callable[[Tensor, list[int], GraphOptions], list[list[ScoredPath]]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GraphSearch:
    """A search through a graph, from `open_graph_search`. N-best methods return a whole list."""

    method: str
    backend: str  # "k2", "k2 subprocess", "kaldi-decoder" or "greedy"
    options: GraphOptions
    _tokenizer: Tokenizer
    _find_paths: _FindPaths | None = None
    _vocabulary: build.Vocabulary | None = None  # Without it, a path's labels are tokens.
    _k2: K2 | None = None

    def with_lm_scale(self, lm_scale: float) -> "GraphSearch":
        """A search that shares this one's graph and k2 process, so it costs nothing to make."""
        return replace(self, options=replace(self.options, lm_scale=lm_scale))

    def close(self) -> None:
        """End the k2 process, for this search and its copies. Dropping them all does the same."""
        if self._k2 is not None:
            self._k2.close()

    def __call__(self, log_probs: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
        greedy = GreedySearch(self._tokenizer)
        if self._find_paths is None:
            return greedy(log_probs, lengths)
        rows = _searchable_rows(log_probs, lengths)
        found = {}
        if rows:
            scores = log_probs.detach()[rows].float().nan_to_num_(_LOG_ZERO).clamp_(min=_LOG_ZERO)
            lists = self._find_paths(scores, lengths[rows].tolist(), self.options)
            found = dict(zip(rows, lists, strict=True))
        results = []
        for row in range(len(lengths)):
            paths, greedy_text = found.get(row, []), ""
            if not paths or self._has_optional_spaces:
                [[best]] = greedy(log_probs[row : row + 1], lengths[row : row + 1])
                greedy_text = best.text
            results.append(self._hypotheses(paths, greedy_text) or [replace(best, fallback=True)])
        return results

    @cached_property
    def _has_optional_spaces(self) -> bool:
        return self._tokenizer.has_words and self._tokenizer.has_unspaced

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {symbol: i for i, symbol in enumerate(self._tokenizer.symbols)}

    def _spell(self, labels: list[int], greedy_text: str) -> list[int]:
        if self._vocabulary is None:
            return labels
        words = [self._vocabulary.words[label] for label in labels]
        if self._vocabulary.over_tokens:
            if WORD_START in words or not (greedy_text and self._tokenizer.is_characters):
                return [self._token_ids[word] for word in words]
            text = _join_words(words, greedy_text, are_letters=True)
        elif self._has_optional_spaces:
            text = _join_words(words, greedy_text, are_letters=False)
        else:
            text = " ".join(words)
        return self._tokenizer.encode_verbatim(text)

    def _hypotheses(self, paths: list[ScoredPath], greedy_text: str) -> list[Hypothesis]:
        """Rank the paths. Of those that split the same text into other words, the best is kept."""
        scale = self.options.lm_scale
        by_tokens: dict[tuple[int, ...], Hypothesis] = {}
        for labels, am, lm in sorted(paths, key=lambda path: -(path[1] + scale * path[2])):
            tokens = tuple(self._spell(labels, greedy_text))
            text = self._tokenizer.decode(tokens)
            by_tokens.setdefault(tokens, Hypothesis(text, tokens, am + scale * lm, am, lm))
        return list(by_tokens.values())


def _join_words(words: list[str], greedy_text: str, *, are_letters: bool) -> str:
    """A path's words as a text, with the spaces that the model itself wrote.

    A path does not record the spaces that the graph leaves free: those beside an unspaced
    character, and all of them if the LM is over letters. They are copied from the greedy text.
    """
    greedy_words = greedy_text.split()
    greedy_spaces = set(accumulate(map(len, greedy_words[:-1])))
    matcher = SequenceMatcher(None, "".join(greedy_words), "".join(words), autojunk=False)
    spaces = {
        place - greedy_start + start
        for greedy_start, start, size in matcher.get_matching_blocks()
        for place in greedy_spaces
        if greedy_start <= place <= greedy_start + size
    }
    text, place = "", 0
    for word in words:
        for i, letter in enumerate(word):
            is_free = are_letters or is_script_break(text, letter)
            text += f" {letter}" if (place in spaces if is_free else i == 0) else letter
            place += 1
    return text.lstrip()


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
    kind, options = GRAPH_METHODS[method], options or GraphOptions()
    k2 = find_k2(k2_python)
    if not issubclass(kind, LmMethod):
        if k2 is None:
            return GraphSearch(method, "greedy", options, tokenizer)
        require_blank_0(tokenizer)
        return GraphSearch(method, k2.name, options, tokenizer, partial(_k2_topology, k2), _k2=k2)
    if k2 is None and kind.needs_k2:
        raise UserError(f"--method {method} needs k2, which does not import here. {INSTALL_K2}")
    if arpa is None:
        raise UserError(f"--method {method} needs a language model. Pass --lm, or run stage 2.")

    folder = build.cached_graph(tokenizer, arpa, cache_dir)
    vocabulary = build.read_vocabulary(folder)
    hlg = read_fst(
        folder / build.HLG_FILE,
        inputs=range(1, tokenizer.vocab_size + 1),
        outputs=range(len(vocabulary.words)),
    )
    if k2 is None:
        kaldi = KaldiBackend(folder / build.HLG_FILE)
        return GraphSearch(method, "kaldi-decoder", options, tokenizer, kaldi, vocabulary)
    arcs, words = k2_arcs(hlg, label_shift=-1)
    k2.call("set_graph", arcs=arcs, words=words)
    if kind.second_pass:
        _set_second_lm(k2, tokenizer, vocabulary, rescoring_arpa or arpa, cache_dir)
    find_paths = partial(_k2_graph, k2, kind)
    return GraphSearch(method, k2.name, options, tokenizer, find_paths, vocabulary, k2)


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
            f"{arpa} lacks {len(missing)} of the graph's {len(first.words) - 1} words, such as "
            f"{', '.join(missing[:5])}, and scores them as unknown."
        )
    known = range(unknown + 1)
    arcs, _ = k2_arcs(read_fst(folder / build.GRAMMAR_FILE, inputs=known, outputs=known), 0)
    words = torch.tensor([labels.get(word, unknown) for word in first.words], dtype=torch.int32)
    k2.call("set_second_lm", arcs=arcs, words=words)


def _k2_topology(
    k2: K2, log_probs: Tensor, lengths: list[int], _: GraphOptions
) -> list[list[ScoredPath]]:
    device = k2_device(k2, log_probs.device)
    return k2.call("search_topology", log_probs=log_probs, lengths=lengths, device=device)


def _k2_graph(
    k2: K2, kind: type[K2Method], log_probs: Tensor, lengths: list[int], options: GraphOptions
) -> list[list[ScoredPath]]:
    pruning = ("search_beam", "output_beam", "min_active_states", "max_active_states")
    return k2.call(
        "search_graph",
        log_probs=log_probs,
        lengths=lengths,
        device=k2_device(k2, log_probs.device),
        lm_scale=options.lm_scale,
        pruning={name: getattr(options, name) for name in pruning},
        num_paths=options.num_paths if issubclass(kind, Nbest) else 0,
        nbest_scale=options.nbest_scale,
        rescore=kind.second_pass,
    )
