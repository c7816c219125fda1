"""The searches over a CTC output, and the word times and seams that it lends to any search."""

import logging
from collections.abc import Iterator, Sequence

from nunatak.decoding.config import SearchFolders
from nunatak.decoding.ctc.alignment import align_words
from nunatak.decoding.ctc.greedy import GreedySearch, PathSoFar
from nunatak.decoding.ctc.prefix_beam import BeamSearch
from nunatak.decoding.fusion import find_language_models, load_fusion, load_neural
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import open_graph_search
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.lm.files import LmFiles
from nunatak.decoding.methods import BeamMethod, K2Method, LatticeRescoring, LmMethod
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Lists, LiveSearch, Progress, Scales, Search
from nunatak.decoding.timing.seams import find_seam
from nunatak.decoding.timing.words import AlignedWord

logger = logging.getLogger(__name__)


def with_ctc_timing(search: Search) -> Search:
    """Fill in the word times and seams that `search` lacks, if its model has a CTC output."""
    tokenizer = search.model.tokenizer

    def align(outputs: Outputs, best: Sequence[Hypothesis]) -> list[list[AlignedWord]]:
        tokens = [hypothesis.tokens for hypothesis in best]
        return align_words(outputs["log_probs"], outputs.lengths, tokens, tokenizer)

    def seam(earlier: Outputs, later: Outputs) -> int:
        paths = [window["log_probs"][0].argmax(dim=1) for window in (earlier, later)]
        return find_seam(paths[0], paths[1], tokenizer)

    if "ctc" in search.model.heads and not (search.align and search.find_seam):
        search.align, search.find_seam = search.align or align, search.find_seam or seam
        search.reads = (*search.reads, "log_probs")
    return search


class BestPath(LiveSearch):
    """Greedy search: the likeliest token of every frame."""

    reads, backend = ("log_probs",), "greedy"

    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        return GreedySearch(self.model.tokenizer)(outputs["log_probs"], outputs.lengths)

    def start(self) -> PathSoFar:
        return PathSoFar(self.model.tokenizer.blank_id)

    def advance(self, states: Sequence[PathSoFar], outputs: Outputs) -> list[Progress]:
        scores, paths = (each.tolist() for each in outputs["log_probs"].max(dim=-1))
        rows = zip(states, paths, scores, outputs.lengths.tolist(), strict=True)
        return [
            Progress(state.extend(path[:length], row), (), state.frames)
            for state, path, row, length in rows
        ]


class PrefixBeam(Search):
    """Prefix beam search, with optional LMs and hotwords."""

    reads, backend = ("log_probs",), "beam search"

    def __init__(self, model: AcousticModel, method: BeamMethod, folders: SearchFolders) -> None:
        super().__init__(model, method)
        self._size, self._nbest = method.sizes()
        self._lm, self._hotwords = load_fusion(self, method, folders.lm)
        self._neural = load_neural(self, method)

    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        return self._search(scales)(outputs["log_probs"], outputs.lengths)

    def submit(self, outputs: Outputs) -> Iterator[list[Hypothesis]]:
        return self._search(self.scales).submit(outputs["log_probs"], outputs.lengths)

    def _search(self, scales: Scales) -> BeamSearch:
        return BeamSearch(
            self.model.tokenizer,
            beam_size=self._size,
            nbest=self._nbest,
            lm=self._lm,
            hotwords=self._hotwords,
            lm_scale=scales.get("lm_scale", 0),
            length_bonus=scales["length_bonus"],
            neural=self._neural.at(scales) if self._neural else None,
        )


class ThroughGraph(Search):
    """icefall's searches through a decoding graph, on k2 or on kaldi-decoder."""

    reads = ("log_probs",)

    def __init__(
        self, model: AcousticModel, method: K2Method, folders: SearchFolders, graph_method: str
    ) -> None:
        super().__init__(model, method)
        first = second = None
        if isinstance(method, LmMethod):
            files = find_language_models(method, folders.lm, f"--method {method.name}")
            assert files is not None
            if isinstance(method, LatticeRescoring):
                second = method.rescoring_lm or files.rescoring
            first, self.lm_files = files.first, LmFiles(files.first, second)
            logger.info("Language model: %s%s", first, f", then {second}" if second else "")
        names = method.given & vars(GraphOptions()).keys()
        self._graph = open_graph_search(
            graph_method,
            model.tokenizer,
            cache_dir=folders.graphs,
            arpa=first,
            rescoring_arpa=second,
            k2_python=method.k2_python,
            options=GraphOptions(**{name: getattr(method, name) for name in names}),
        )
        self.backend = self._graph.backend

    def search(self, outputs: Outputs, scales: Scales) -> Lists:
        search = self._graph.with_lm_scale(scales.get("lm_scale", 0))
        return search(outputs["log_probs"], outputs.lengths)

    def close(self) -> None:
        self._graph.close()
