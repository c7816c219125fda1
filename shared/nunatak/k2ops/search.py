"""Lattice searches on k2. They take and return tensors and plain data, which a pipe can carry."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import k2
import torch
from torch import Tensor

# Word sequences intersected with a lattice in one call, which bounds the memory.
_SEQUENCES_AT_ONCE = 25
_BACK_OFF = 1 << 30  # No word has this label.


class ScoredPath(NamedTuple):
    """A path through a lattice, with its acoustic and language-model scores in natural logs."""

    labels: list[int]  # words of the graph, or tokens if there is no graph
    am_score: float
    lm_score: float  # before scaling


class K2Decoder:
    """Holds an HLG and an optional second language model, and searches batches with them.

    A graph is given in k2's layout: `arcs` is (arcs, 4) in int32, ordered by source state. Its
    columns are the source, the destination, the label and the bits of a float32 score.
    """

    def __init__(self) -> None:
        self._hlg: k2.Fsa = None
        self._hlg_scale = 1.0
        self._second_lm: k2.Fsa = None
        self._second_lm_words = torch.empty(0)

    def set_graph(self, arcs: Tensor, words: Tensor) -> None:
        """Set the HLG. `words` holds the word that each arc emits, 0 for none, or -1 if final."""
        hlg = k2.create_fsa_vec([k2.Fsa(arcs)])
        hlg.words = words
        self._hlg = k2.arc_sort(hlg)
        self._hlg.lm_scores = self._hlg.scores.clone()
        self._hlg_scale = 1.0

    def set_second_lm(self, arcs: Tensor, words: Tensor) -> None:
        """Set the LM that rescores. Label 0 backs off, and `words[i]` is its label for word i."""
        lm = k2.create_fsa_vec([k2.Fsa(arcs)])
        # Label 0 is needed for the loops in which the LM waits out frames with no word.
        lm = _relabelled(lm, lm.labels.masked_fill(lm.labels == 0, _BACK_OFF))
        lm.second_scores = lm.scores.clone()
        lm.scores = torch.zeros_like(lm.scores)
        self._second_lm = k2.arc_sort(k2.add_epsilon_self_loops(lm))
        self._second_lm_words = words

    def runs_on(self, device: str) -> bool:
        """Whether this k2 and its torch both have machine code for a GPU, such as `cuda:0`."""
        if not (k2.with_cuda and torch.cuda.is_available()):
            return False
        import _k2  # k2's C++ extension, which has its build flags

        major, minor = torch.cuda.get_device_capability(device)
        # Machine code runs on cards of its own major version, from its minor version on.
        fitting = re.compile(rf"sm_{major}[0-{minor}](?!\d)")
        torch_code, k2_code = " ".join(torch.cuda.get_arch_list()), _k2.version.cmake_cuda_flags
        return bool(fitting.search(torch_code) and fitting.search(k2_code))

    def search_topology(
        self, log_probs: Tensor, lengths: list[int], device: str
    ) -> list[list[ScoredPath]]:
        """Return the best path of each utterance through the CTC topology."""
        log_probs = log_probs.to(device)
        # The standard topology is quadratic in the vocabulary. This one takes the same frame
        # labels, and `unique_consecutive` below reads them as the standard one would.
        topology = k2.ctc_topo(log_probs.size(2) - 1, modified=True, device=log_probs.device)
        lattices = k2.intersect_dense_pruned(
            k2.create_fsa_vec([k2.arc_sort(topology)]),
            _frames(log_probs, lengths),
            search_beam=4.0,
            output_beam=1.0,
            min_active_states=1,
            max_active_states=1000,
        )
        results: list[list[ScoredPath]] = []
        for lattice in _split(lattices):
            if lattice is None:
                results.append([])
                continue
            path = k2.shortest_path(lattice, use_double_scores=True)
            tokens = _emitted(path.labels.unique_consecutive())
            results.append([ScoredPath(labels=tokens, am_score=_total(path.scores), lm_score=0.0)])
        return results

    def search_graph(
        self,
        log_probs: Tensor,
        lengths: list[int],
        device: str,
        lm_scale: float,
        pruning: dict[str, float],
        num_paths: int,
        nbest_scale: float,
        rescore: str | None,
    ) -> list[list[ScoredPath]]:
        """Return each utterance's best path, then the distinct texts of `num_paths` samples.

        An utterance whose lattice is empty gets an empty list.
        `rescore` says what the second LM scores: "lattice", "paths" or None.
        """
        log_probs = log_probs.to(device)
        self._hlg = self._hlg.to(log_probs.device)
        if lm_scale != self._hlg_scale:
            self._hlg.scores = self._hlg.lm_scores * lm_scale
            self._hlg_scale = lm_scale
        lattices = k2.intersect_dense_pruned(self._hlg, _frames(log_probs, lengths), **pruning)
        results: list[list[ScoredPath]] = []
        for lattice in _split(lattices):
            if lattice is None:
                results.append([])
                continue
            lattice.am_scores = lattice.scores - lm_scale * lattice.lm_scores
            lattice = _relabelled(lattice, lattice.words)
            if rescore == "lattice":
                lattice = self._rescored(lattice, lm_scale)
            paths = _best_paths(lattice)
            if num_paths:
                sampled = _sample_words(lattice, num_paths, nbest_scale)
                paths += _align(lattice, [words for words in sampled if words != paths[0].labels])
            results.append(self._rescored_paths(paths) if rescore == "paths" else paths)
        return results

    def _rescored(self, lattices: k2.Fsa, lm_scale: float) -> k2.Fsa:
        """Return the same paths of words, with the second LM's scores in place of the first's."""
        # The LM backs off while the lattice waits in a loop.
        waiting, origins = k2.add_epsilon_self_loops(lattices, ret_arc_map=True)
        words = waiting.labels
        labels = torch.where(words > 0, self._second_lm_words[words.clamp(min=0).long()], words)
        waiting = _relabelled(waiting, labels.masked_fill(origins < 0, _BACK_OFF))
        rescored = _intersect(self._second_lm, waiting)
        rescored.lm_scores = rescored.second_scores
        rescored.scores = rescored.am_scores + lm_scale * rescored.lm_scores
        return _relabelled(rescored, rescored.words)

    def _rescored_paths(self, paths: list[ScoredPath]) -> list[ScoredPath]:
        chains = k2.linear_fsa([path.labels for path in paths])
        # k2 checks strides, and a plain clone of one element keeps that of the arc table.
        chains.words = chains.labels.clone(memory_format=torch.contiguous_format)
        chains.am_scores = torch.zeros(chains.num_arcs)
        rescored = _best_paths(self._rescored(chains, lm_scale=1.0))
        return [path._replace(lm_score=rescored[i].lm_score) for i, path in enumerate(paths)]


def _frames(log_probs: Tensor, lengths: list[int]) -> k2.DenseFsaVec:
    segments = [[i, 0, length] for i, length in enumerate(lengths)]
    return k2.DenseFsaVec(log_probs, torch.tensor(segments, dtype=torch.int32))


def _split(lattices: k2.Fsa) -> Iterator[k2.Fsa | None]:
    """Yield each lattice as a batch of one, or None if it has no path.

    Working on them separately keeps a result independent of its batch, and keeps an empty lattice
    from failing the others.
    """
    lattices = lattices.to("cpu")
    for i in range(lattices.shape[0]):
        lattice = k2.connect(k2.index_fsa(lattices, torch.tensor([i], dtype=torch.int32)))
        yield k2.top_sort(lattice) if lattice.num_arcs else None


def _relabelled(fsas: k2.Fsa, labels: Tensor) -> k2.Fsa:
    """Return a copy with other labels. k2 caches properties, so they must not change in place."""
    arcs = fsas.arcs.clone()
    arcs.values()[:, 2] = labels
    copy = k2.Fsa(arcs)
    for name, values in fsas.named_tensor_attr(include_scores=False):
        setattr(copy, name, values)
    return copy


def _intersect(one: k2.Fsa, many: k2.Fsa) -> k2.Fsa:
    """Intersect each of `many` with `one`, which is sorted by label. Label 0 is no epsilon here."""
    all_to_first = torch.zeros(many.shape[0], dtype=torch.int32)
    product = k2.intersect_device(one, many, all_to_first, sorted_match_a=True)
    return k2.top_sort(k2.connect(product))


def _best_paths(lattices: k2.Fsa) -> list[ScoredPath]:
    best = k2.shortest_path(lattices, use_double_scores=True)
    shape = best.arcs.shape()
    edges = shape.row_splits(2)[shape.row_splits(1).long()]  # each path's first arc
    sizes = edges.diff().tolist()
    words, am, lm = (values.split(sizes) for values in (best.words, best.am_scores, best.lm_scores))
    return [
        ScoredPath(labels=_emitted(words[i]), am_score=_total(am[i]), lm_score=_total(lm[i]))
        for i in range(len(sizes))
    ]


def _sample_words(lattice: k2.Fsa, num_paths: int, nbest_scale: float) -> list[list[int]]:
    """Return the distinct word sequences of sampled paths. A smaller scale gives more of them."""
    flattened = _relabelled(lattice, lattice.labels)
    flattened.scores = lattice.scores * nbest_scale
    # Despite its name this draws at evenly spaced quantiles, so the result is repeatable.
    paths = k2.random_paths(flattened, use_double_scores=True, num_paths=num_paths)
    words = k2.ragged.index(lattice.words, paths).remove_values_leq(0).tolist()[0]
    return [list(sequence) for sequence in sorted(set(map(tuple, words)))]


def _align(lattice: k2.Fsa, sequences: list[list[int]]) -> list[ScoredPath]:
    """Find the best path of each word sequence, since a sampled path is seldom the best one."""
    lattice = k2.arc_sort(lattice)
    paths = []
    for start in range(0, len(sequences), _SEQUENCES_AT_ONCE):
        chains = k2.linear_fsa(sequences[start : start + _SEQUENCES_AT_ONCE])
        paths += _best_paths(_intersect(lattice, k2.add_epsilon_self_loops(chains)))
    return paths


def _emitted(labels: Tensor) -> list[int]:
    return labels[labels > 0].tolist()


def _total(scores: Tensor) -> float:
    return scores.double().sum().item()
