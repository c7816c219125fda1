"""Any `--method` behind one call, with its language models, graphs and scales."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nunatak.config import flag
from nunatak.decoding.config import BEAM_ONLY, LATTICE_ONLY, SearchConfig
from nunatak.decoding.ctc.attention_rescoring import add_attention_scores, rerank
from nunatak.decoding.ctc.prefix_beam import MAX_BEAM_SIZE, BeamSearch
from nunatak.decoding.graph.k2_backend import INSTALL_K2, k2_imports
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import GraphSearch, open_graph_search
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.errors import UserError
from nunatak.files import content_hash
from nunatak.lm.files import LmFiles, find_models
from nunatak.lm.hotwords import DEFAULT_BOOST, Hotwords, read_hotwords
from nunatak.lm.model import LanguageModel

logger = logging.getLogger(__name__)

Scales = Mapping[str, float]
DEFAULT_SCALES: Scales = {"lm_scale": 0.5, "length_bonus": 0.0, "attention_scale": 0.5}
DEFAULT_BEAM_SIZE = 8
_RESCORING = ("nbest-rescoring", "whole-lattice-rescoring")


class Decoder:
    """`config` has been through `for_method`. `lm_dir` is used if it names no language model."""

    def __init__(
        self, model: AcousticModel, config: SearchConfig, lm_dir: Path | None, graph_dir: Path
    ) -> None:
        self.model, self.config = model, config
        self.uses_attention = config.method == "attention-decoder"
        if self.uses_attention and not model.has_attention_decoder:
            raise UserError(
                f"{model.path} has no attention decoder. Train with --att-rate 0.3, or use "
                "--method ctc-beam-search."
            )
        self.uses_beam = config.method == "ctc-beam-search" or (
            self.uses_attention and not _rescores_lattice(config)
        )
        self.lm_files = _language_models(config, lm_dir, self.uses_beam)
        wanted = max(DEFAULT_BEAM_SIZE, config.num_paths or 1, config.nbest or 1)
        self.beam_size = config.beam_size or min(wanted, MAX_BEAM_SIZE)
        self._graph: GraphSearch | None = None
        if self.uses_beam:
            self._beam = self._open_beam()
        else:
            self._graph = self._open_graph(graph_dir)
        self.backend = self._graph.backend if self._graph else "beam search"
        used = {
            "lm_scale": self.lm_files is not None,
            "length_bonus": self.uses_beam,
            "attention_scale": self.uses_attention,
        }
        given = {name: getattr(config, name) for name in used if used[name]}
        self.open_scales = [name for name, value in given.items() if value is None]
        self.scales: Scales = given | {name: DEFAULT_SCALES[name] for name in self.open_scales}

    def __call__(
        self, outputs: Outputs, references: Sequence[str] | None = None
    ) -> list[list[Hypothesis]]:
        """Each utterance's hypotheses, best first. Only nbest-oracle reads `references`."""
        lists = self.search(outputs, self.scales, references)
        if not self.uses_attention:
            return lists
        lists = add_attention_scores(self.model, outputs, lists)
        return [rerank(found, self.scales["attention_scale"]) for found in lists]

    def search(
        self, outputs: Outputs, scales: Scales, references: Sequence[str] | None
    ) -> list[list[Hypothesis]]:
        """All but the attention decoder, at any scales."""
        if self._graph is None:
            return self._beam(scales)(outputs.log_probs, outputs.lengths)
        search = self._graph.with_lm_scale(scales.get("lm_scale", 0))
        return search(outputs.log_probs, outputs.lengths, references)

    def close(self) -> None:
        if self._graph is not None:
            self._graph.close()

    def identity(self) -> dict[str, Any]:
        """What decides the text, besides the model and the scales. Files count by content."""
        first, second = self.lm_files or (None, None)
        files = {"lm": first, "rescoring_lm": second, "hotwords": self.config.hotwords}
        values = self.config.given() - {*files, *DEFAULT_SCALES, "lm_dir", "k2_python"}
        facts = {name: getattr(self.config, name) for name in sorted(values)}
        facts |= {name: content_hash(path)[:16] for name, path in files.items() if path}
        if self.backend.startswith("k2"):
            facts["k2_python"] = "k2"
        return facts

    def _open_beam(self) -> Callable[[Scales], BeamSearch]:
        config, tokenizer = self.config, self.model.tokenizer
        beam_size, nbest = self.beam_size, config.nbest or 1
        if self.uses_attention:
            nbest = max(nbest, min(config.num_paths or beam_size, beam_size))
        hotwords = lm = None
        if config.hotwords:
            boost = DEFAULT_BOOST if config.hotword_boost is None else config.hotword_boost
            hotwords = Hotwords(read_hotwords(config.hotwords, tokenizer, boost), tokenizer)

        def beam(scales: Scales) -> BeamSearch:
            return BeamSearch(
                tokenizer,
                beam_size=beam_size,
                nbest=nbest,
                lm=lm,
                hotwords=hotwords,
                lm_scale=scales.get("lm_scale", 0),
                length_bonus=scales["length_bonus"],
            )

        beam(DEFAULT_SCALES)  # refuses bad sizes before a large model is read
        if self.lm_files:
            logger.info("Language model: %s", self.lm_files.first)
            lm = LanguageModel(self.lm_files.first, tokenizer)
        return beam

    def _open_graph(self, graph_dir: Path) -> GraphSearch:
        config = self.config
        first, second = self.lm_files or (None, None)
        names = config.given() & {"num_paths", "nbest_scale", "search_beam"}
        if first:
            logger.info("Language model: %s%s", first, f", then {second}" if second else "")
        return open_graph_search(
            "nbest" if self.uses_attention else config.method,
            self.model.tokenizer,
            cache_dir=graph_dir,
            arpa=first,
            rescoring_arpa=second,
            k2_python=config.k2_python,
            options=GraphOptions(**{name: getattr(config, name) for name in names}),
        )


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


def _language_models(config: SearchConfig, default: Path | None, uses_beam: bool) -> LmFiles | None:
    if config.method == "ctc-decoding":
        return None
    if uses_beam and config.lm_scale == 0 and not (config.lm or config.lm_dir):
        return None
    folder = config.lm_dir or default
    files = LmFiles(config.lm) if config.lm else find_models(folder) if folder else None
    if files is None:
        if config.lm_dir:
            raise UserError(f"{folder} holds no ARPA file. Check --lm-dir, or run stage 2.")
        if config.lm_scale is not None or not uses_beam:
            user = "--lm-scale" if uses_beam else f"--method {config.method}"
            raise UserError(f"{user} needs a language model. Give --lm ARPA, or run stage 2.")
        return None
    second = config.rescoring_lm or files.rescoring
    return LmFiles(files.first, second if config.method in _RESCORING else None)
