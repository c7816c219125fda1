"""The searches that a CTC output provides, and rescoring them with an attention decoder."""

import logging
from collections.abc import Iterator, Sequence

from nunatak.config import flag
from nunatak.decoding.config import BEAM_ONLY, LATTICE_ONLY, SearchConfig
from nunatak.decoding.ctc.alignment import AlignedWord, align_words
from nunatak.decoding.ctc.attention_rescoring import add_attention_scores, rerank
from nunatak.decoding.ctc.greedy import GreedySearch, PathSoFar
from nunatak.decoding.ctc.prefix_beam import MAX_BEAM_SIZE, BeamSearch
from nunatak.decoding.ctc.seams import find_seam
from nunatak.decoding.fusion import find_language_models, load_hotwords, load_language_model
from nunatak.decoding.graph.k2_backend import INSTALL_K2, k2_imports
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import open_graph_search
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.live import LiveSearch, Progress
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import DEFAULT_SCALES, Lists, Scales, Search, SearchFolders
from nunatak.errors import UserError

logger = logging.getLogger(__name__)

DEFAULT_BEAM_SIZE = 8
# A frame of the beam search costs about as much for one utterance as for many.
_POOLED_PREFIXES = 1 << 14


class CtcSearch(Search):
    """Every search of a CTC output finds times and seams from its log-probabilities."""

    reads: tuple[str, ...] = ("log_probs",)

    def align(self, outputs: Outputs, best: Sequence[Hypothesis]) -> list[list[AlignedWord]]:
        tokens = [hypothesis.tokens for hypothesis in best]
        return align_words(outputs["log_probs"], outputs.lengths, tokens, self.model.tokenizer)

    def find_seam(self, earlier: Outputs, later: Outputs) -> int:
        paths = [window["log_probs"][0].argmax(dim=1) for window in (earlier, later)]
        return find_seam(paths[0], paths[1], self.model.tokenizer)


class BestPath(CtcSearch, LiveSearch):
    """Greedy search takes the likeliest token of every frame."""

    backend = "greedy"

    def at_scales(self, outputs: Outputs, points: Sequence[Scales]) -> Iterator[Lists]:
        yield GreedySearch(self.model.tokenizer)(outputs["log_probs"], outputs.lengths)

    def start(self) -> PathSoFar:
        return PathSoFar()

    def advance(self, states: Sequence[PathSoFar], outputs: Outputs) -> list[Progress]:
        scores, paths = (each.tolist() for each in outputs["log_probs"].max(dim=-1))
        rows = zip(states, paths, scores, outputs.lengths.tolist(), strict=True)
        return [
            Progress(state.extend(path[:length], row), (), state.frames)
            for state, path, row, length in rows
        ]


class PrefixBeam(CtcSearch):
    """The prefix beam search, with an optional n-gram model and hotwords."""

    backend = "beam search"

    def __init__(self, model: AcousticModel, config: SearchConfig, folders: SearchFolders) -> None:
        super().__init__(model, config)
        self.lm_files = find_language_models(config, folders.lm, uses_beam=True)
        self.use_scales(["lm_scale", "length_bonus"] if self.lm_files else ["length_bonus"])
        wanted = max(DEFAULT_BEAM_SIZE, config.num_paths or 1, config.nbest or 1)
        self._size, self._nbest = config.beam_size or min(wanted, MAX_BEAM_SIZE), config.nbest or 1
        if config.method == "attention-decoder":
            self._nbest = max(self._nbest, min(config.num_paths or self._size, self._size))
        self.pooled_utterances = _POOLED_PREFIXES // self._size
        self._hotwords, self._lm = load_hotwords(config, model.tokenizer), None
        self._search(DEFAULT_SCALES)  # This refuses bad sizes before a large model is read.
        self._lm = load_language_model(self.lm_files, model.tokenizer)

    def _search(self, scales: Scales) -> BeamSearch:
        return BeamSearch(
            self.model.tokenizer,
            beam_size=self._size,
            nbest=self._nbest,
            lm=self._lm,
            hotwords=self._hotwords,
            lm_scale=scales.get("lm_scale", 0),
            length_bonus=scales["length_bonus"],
        )

    def at_scales(self, outputs: Outputs, points: Sequence[Scales]) -> Iterator[Lists]:
        return (self._search(scales)(outputs["log_probs"], outputs.lengths) for scales in points)


class ThroughGraph(CtcSearch):
    """icefall's searches through a decoding graph, on k2 or on kaldi-decoder."""

    def __init__(self, model: AcousticModel, config: SearchConfig, folders: SearchFolders) -> None:
        super().__init__(model, config)
        self.lm_files = find_language_models(config, folders.lm, uses_beam=False)
        first, second = self.lm_files or (None, None)
        if first:
            self.use_scales(["lm_scale"])
            logger.info("Language model: %s%s", first, f", then {second}" if second else "")
        names = config.given() & {"num_paths", "nbest_scale", "search_beam"}
        self._graph = open_graph_search(
            "nbest" if config.method == "attention-decoder" else config.method,
            model.tokenizer,
            cache_dir=folders.graphs,
            arpa=first,
            rescoring_arpa=second,
            k2_python=config.k2_python,
            options=GraphOptions(**{name: getattr(config, name) for name in names}),
        )
        self.backend = self._graph.backend

    def at_scales(self, outputs: Outputs, points: Sequence[Scales]) -> Iterator[Lists]:
        for scales in points:
            search = self._graph.with_lm_scale(scales.get("lm_scale", 0))
            yield search(outputs["log_probs"], outputs.lengths)

    def close(self) -> None:
        self._graph.close()


class AttentionRescoring(CtcSearch):
    """Reranks the n-best lists of the beam search, or of a k2 lattice, by the attention decoder."""

    reads = ("log_probs", "hidden")

    def __init__(self, model: AcousticModel, config: SearchConfig, folders: SearchFolders) -> None:
        super().__init__(model, config)
        kind = ThroughGraph if _rescores_lattice(config) else PrefixBeam
        self._first = first = kind(model, config, folders)
        self.backend, self.lm_files = first.backend, first.lm_files
        self.scales, self.tuning_rounds = first.scales, first.tuning_rounds
        self.pooled_utterances = first.pooled_utterances
        self.use_scales(["attention_scale"])

    def at_scales(self, outputs: Outputs, points: Sequence[Scales]) -> Iterator[Lists]:
        """The decoder is slow, so the first pass's scales are tuned without it."""
        if "attention_scale" not in points[0]:
            yield from self._first.at_scales(outputs, points)
            return
        lists = next(self._first.at_scales(outputs, points[:1]))
        lists = add_attention_scores(self.model, outputs, lists)
        for scales in points:
            yield [rerank(found, scales["attention_scale"]) for found in lists]

    def close(self) -> None:
        self._first.close()


def open_best_path(model: AcousticModel, config: SearchConfig, folders: SearchFolders) -> Search:
    """k2 finds the same path many times more slowly, so it runs only if --k2-python asks for it."""
    return ThroughGraph(model, config, folders) if config.k2_python else BestPath(model, config)


def _rescores_lattice(config: SearchConfig) -> bool:
    """attention-decoder takes its list from k2 if k2 is there, unless a flag asks for the beam."""
    for_beam, for_lattice = (sorted(config.given() & names) for names in (BEAM_ONLY, LATTICE_ONLY))
    if for_beam and for_lattice:
        raise UserError(
            f"attention-decoder rescores the beam search's list ({flag(for_beam[0])}) or a k2 "
            f"lattice's ({flag(for_lattice[0])}), not both. Leave one flag out."
        )
    has_k2 = config.k2_python is not None or k2_imports()
    if for_lattice and not has_k2:
        raise UserError(
            f"{flag(for_lattice[0])} is for a k2 lattice. Leave it out to rescore the beam "
            f"search's list. {INSTALL_K2}"
        )
    return has_k2 and not for_beam
