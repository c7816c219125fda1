"""The built-in decoding methods, one record each.

Each record imports its search only in `open`, so that reading flags needs no torch.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from nunatak.config import flag, option, options_of
from nunatak.decoding.beam import MAX_BEAM_SIZE, check_nbest
from nunatak.decoding.config import Method, Scale, SearchFolders, scale
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.rescoring import Rescorer
from nunatak.errors import UserError

if TYPE_CHECKING:
    from nunatak.decoding.model import AcousticModel
    from nunatak.decoding.search import Search

NEURAL_NBEST = 32  # the default beam size, and so the list's length, for a neural LM to rescore
_LODR_OPTIONS = {"lodr_lm", "lodr_order", "lodr_lm_scale"}
NEURAL_OPTIONS = {"neural_lm_scale", "neural_length_bonus", "neural_lm_avg", *_LODR_OPTIONS}
NEURAL_SWITCHES = {"lodr", "neural_lm_fusion"}


@dataclass(frozen=True)
class NbestMethod(Method):
    """A method whose search returns n-best lists, which can be written and rescored."""

    nbest: int | None = option(None, "Also write n-best lists of this length.", at_least=1)
    neural_lm: Path | None = option(
        None,
        "Rescore with a checkpoint of nunatak train-lm, or a Hugging Face causal LM such as "
        "openai-community/gpt2. Without --method, this selects the model's beam search.",
    )
    neural_lm_avg: int = option(
        1, "Number of epochs to average, ending at --neural-lm's epoch-N.pt.", at_least=1
    )
    neural_lm_scale: float = scale(
        0.3,
        "Neural LM weight.",
        grid=(0, 0.05, 0.1, 0.2, 0.4, 0.5, 0.7, 1, 1.4, 2, 3),
        stage=Rescorer.STAGE,
        at_least=0,
        at_most=100,
    )
    neural_length_bonus: float = scale(
        0,
        "Bonus beside --neural-lm: per word in rescoring, and per token in fusion.",
        grid=(-2, -1, 0.5, 1, 2, 3, 4, 6, 8),
        stage=Rescorer.STAGE,
        at_least=-100,
        at_most=100,
    )
    lodr: bool = option(
        False, "Subtract a token n-gram beside --neural-lm. The other LODR flags imply it."
    )
    lodr_lm: Path | None = option(
        None, "That n-gram's ARPA file. (default: estimated from the training transcripts)"
    )
    lodr_order: int = option(2, "Order of the estimated n-gram.", at_least=1, at_most=5)
    lodr_lm_scale: float = scale(
        -0.1,
        "LODR weight.",
        grid=(-1, -0.7, -0.5, -0.35, -0.2, 0),
        stage=Rescorer.STAGE,
        at_least=-100,
        at_most=0,
    )

    @property
    def uses_lodr(self) -> bool:
        return self.lodr or bool(self.given & _LODR_OPTIONS)

    @property
    def neural_lm_rescores(self) -> bool:
        return self.neural_lm is not None

    def __post_init__(self) -> None:
        idle = {name for name in self.given & NEURAL_SWITCHES if getattr(self, name)}
        idle |= self.given & NEURAL_OPTIONS
        if "lodr" in self.given and not self.lodr and self.uses_lodr:
            raise UserError(f"--lodr false contradicts {flag(min(idle & _LODR_OPTIONS))}.")
        if self.given >= {"lodr_lm", "lodr_order"}:
            raise UserError("--lodr-order is for an estimated n-gram. Leave it or --lodr-lm out.")
        if idle and not self.neural_lm:
            raise UserError(f"{flag(min(idle))} needs --neural-lm CHECKPOINT_OR_HUB_NAME.")
        if self.neural_lm and self.is_oracle:
            raise UserError(f"--method {self.name} picks by the reference. Leave out --neural-lm.")

    def scales(self) -> dict[str, Scale]:
        unused = set() if self.uses_lodr else _LODR_OPTIONS
        unused = unused if self.neural_lm else NEURAL_OPTIONS
        return {name: each for name, each in super().scales().items() if name not in unused}

    def rescorers(self, model: AcousticModel) -> list[Rescorer]:
        if not self.neural_lm_rescores:
            return super().rescorers(model)
        from nunatak.decoding.neural.rescorers import neural_rescorers

        return [*super().rescorers(model), *neural_rescorers(self, model)]


@dataclass(frozen=True)
class LmMethod(Method):
    """A method that uses an n-gram language model."""

    lm: Path | None = option(None, "N-gram LM, as an ARPA file, which may be compressed.")
    lm_dir: Path | None = option(None, "Folder that holds the LM. (default: stage 2's data/lm)")
    lm_scale: float = scale(
        0.5, "LM weight.", grid=(0, 0.1, 0.2, 0.35, 0.7, 1, 1.4, 2, 3), at_least=0, at_most=100
    )

    @classmethod
    def configured(cls, values: Mapping[str, Any], flags: Collection[str]) -> Self:
        if "lm_dir" in flags:
            if "lm" in flags:
                raise UserError("--lm and --lm-dir both name the language model. Leave one out.")
            values = {name: value for name, value in values.items() if name != "lm"}
        return super().configured(values, flags)


@dataclass(frozen=True)
class BeamMethod(LmMethod, NbestMethod):
    """A beam search with shallow fusion of LMs and hotwords."""

    beam_size: int = option(8, "Beam size.", at_least=1, at_most=MAX_BEAM_SIZE)
    length_bonus: float = scale(
        0,
        "Bonus per word or token.",
        grid=(*range(-4, 5), 6, 8),
        at_least=-100,
        at_most=100,
    )
    hotwords: Path | None = option(None, "File of phrases to boost, one per line.")
    hotword_boost: float = option(1.5, "Bonus per hotword token.", at_least=-100, at_most=100)
    neural_lm_fusion: bool = option(
        False, "Shallow fusion in place of rescoring, for a --neural-lm on the model's tokens."
    )
    lm_scale_offset: float = scale(
        0,
        "Added to --lm-scale in rescoring, where --neural-lm takes over from the n-gram.",
        grid=(-1.4, -1, -0.7, -0.5, -0.35, -0.2),
        stage=Rescorer.STAGE,
        at_least=-100,
        at_most=100,
    )

    @property
    def neural_lm_rescores(self) -> bool:
        return super().neural_lm_rescores and not self.neural_lm_fusion

    def scales(self) -> dict[str, Scale]:
        """A fused neural LM is tuned last in the first pass."""
        found = super().scales()
        if not self.neural_lm_rescores:
            del found["lm_scale_offset"]
        for name in found.keys() & NEURAL_OPTIONS if self.neural_lm_fusion else ():
            found[name] = found[name]._replace(stage=Rescorer.STAGE - 1)
        return dict(sorted(found.items(), key=lambda item: item[1].stage))

    def __post_init__(self) -> None:
        super().__post_init__()
        if "lm_scale_offset" in self.given and not self.neural_lm_rescores:
            raise UserError("--lm-scale-offset is for rescoring by --neural-lm. Leave it out.")
        if "hotword_boost" in self.given and self.hotwords is None:
            raise UserError("--hotword-boost needs --hotwords FILE, a file of phrases.")
        if "beam_size" in self.given:
            check_nbest(self.nbest or 1, self.beam_size)

    def sizes(self, rescored: int | None = None) -> tuple[int, int]:
        """The beam size, whose default grows to hold the n-best list, and that list's length.

        A list that will be rescored is the whole beam, or its `rescored` best.
        """
        beam, nbest = self.beam_size, self.nbest or 1
        if "beam_size" not in self.given:
            wanted = rescored or (NEURAL_NBEST if self.neural_lm_rescores else 1)
            beam = min(max(beam, nbest, wanted), MAX_BEAM_SIZE)
        if any(each.stage == Rescorer.STAGE for each in self.scales().values()):
            nbest = max(nbest, min(rescored or beam, beam))
        return beam, nbest


@dataclass(frozen=True)
class K2Method(Method):
    """A method that can run on k2. `open_graph_search` reads the class variables."""

    head = "ctc"
    needs_k2: ClassVar[bool] = False
    second_pass: ClassVar[str | None] = None  # what a second LM rescores: "paths" or "lattice"

    k2_python: Path | None = option(None, "Python interpreter that has k2.", scope="host")

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.ctc.searches import ThroughGraph

        return ThroughGraph(model, self, folders, self.name)


@dataclass(frozen=True)
class CtcDecoding(K2Method):
    """CTC greedy search."""

    name = "ctc-decoding"

    @classmethod
    def configured(cls, values: Mapping[str, Any], flags: Collection[str]) -> Self:
        # k2 finds the same path far more slowly, so a config's k2-python is only for lattices.
        return super().configured({k: v for k, v in values.items() if k in flags}, flags)

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.ctc.searches import BestPath

        return super().open(model, folders) if self.k2_python else BestPath(model, self)


@dataclass(frozen=True)
class CtcBeamSearch(BeamMethod):
    """CTC prefix beam search."""

    name, head = "ctc-beam-search", "ctc"

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.ctc.searches import PrefixBeam

        return PrefixBeam(model, self, folders)


@dataclass(frozen=True)
class OneBest(K2Method, LmMethod):
    """The best path through an HLG graph."""

    name = "1best"
    search_beam: float = option(GraphOptions.search_beam, "Pruning beam, in nats.", at_least=0.01)


@dataclass(frozen=True)
class Nbest(OneBest, NbestMethod):
    """Paths sampled from an HLG lattice."""

    name, needs_k2 = "nbest", True
    num_paths: int = option(
        GraphOptions.num_paths, "Paths sampled from the lattice.", at_least=1, at_most=10_000
    )
    nbest_scale: float = option(
        GraphOptions.nbest_scale, "Scale of the lattice's scores in sampling.", at_least=0
    )


@dataclass(frozen=True)
class NbestOracle(Nbest):
    """The sampled path with the fewest errors."""

    name, is_oracle = "nbest-oracle", True


@dataclass(frozen=True)
class LatticeRescoring(OneBest):
    """An HLG lattice, rescored by a second n-gram LM."""

    name, needs_k2, second_pass = "whole-lattice-rescoring", True, "lattice"
    rescoring_lm: Path | None = option(None, "Second-pass n-gram LM, as an ARPA file.")


@dataclass(frozen=True)
class NbestRescoring(Nbest, LatticeRescoring):
    """Sampled paths, rescored by a second n-gram LM."""

    name, second_pass = "nbest-rescoring", "paths"


@dataclass(frozen=True)
class AttentionRescoring(NbestMethod):
    """A mixin that rescores any method's n-best lists with the model's attention decoder."""

    head = "attention"
    attention_scale: float = scale(
        0.5,
        "Attention decoder weight.",
        grid=(0, 0.1, 0.25, 1, 2, 4, 8),
        stage=Rescorer.STAGE,
        at_least=0,
    )

    def rescorers(self, model: AcousticModel) -> list[Rescorer]:
        from nunatak.decoding.attention_rescoring import AttentionRescorer

        return [*super().rescorers(model), AttentionRescorer(model)]


@dataclass(frozen=True)
class AttentionDecoder(AttentionRescoring, CtcBeamSearch, Nbest):
    """Attention rescoring of a k2 lattice's paths, or of the CTC beam search's n-best list."""

    name = "attention-decoder"

    def sizes(self, rescored: int | None = None) -> tuple[int, int]:
        return super().sizes(self.num_paths if "num_paths" in self.given else None)

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        """The first pass is k2's if k2 is installed, unless a flag of the beam search is set."""
        from nunatak.decoding.ctc.searches import ThroughGraph
        from nunatak.decoding.graph.k2_backend import INSTALL_K2, k2_imports

        for_beam = sorted(self.given - options_of([Nbest, AttentionRescoring]).keys())
        for_lattice = sorted(self.given & {"k2_python", "nbest_scale", "search_beam"})
        if for_beam and for_lattice:
            raise UserError(
                f"{self.name} rescores the beam search's list ({flag(for_beam[0])}) or a k2 "
                f"lattice's ({flag(for_lattice[0])}), not both. Leave one flag out."
            )
        if not for_beam and (self.k2_python or k2_imports()):
            search = ThroughGraph(model, self, folders, Nbest.name)
            del search.scales["length_bonus"]
            return search
        if for_lattice:
            raise UserError(
                f"{flag(for_lattice[0])} is for a k2 lattice. Leave it out to rescore the beam "
                f"search's list. {INSTALL_K2}"
            )
        return super().open(model, folders)


@dataclass(frozen=True)
class TransducerGreedySearch(Method):
    """RNN-T greedy search."""

    name, head = "greedy_search", "transducer"
    blank_penalty: float = scale(
        0,
        "Penalty on the blank's logit, against deletions.",
        grid=(0.5, 1, 1.5, 2, 3),
        stage=1,
        at_least=0,
        at_most=100,
    )

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.transducer.greedy import TransducerGreedy

        return TransducerGreedy(model, self)


@dataclass(frozen=True)
class ModifiedBeamSearch(BeamMethod, TransducerGreedySearch):
    """RNN-T beam search, with at most one token per frame."""

    name = "modified_beam_search"
    beam_size: int = option(4, "Beam size.", at_least=1, at_most=MAX_BEAM_SIZE)
    length_norm: bool = option(False, "Rank final hypotheses by score per token, as icefall does.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length_norm and self.neural_lm_rescores:
            raise UserError("rescoring by --neural-lm undoes --length-norm. Leave that out.")

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.transducer.beam_search import TransducerBeam

        return TransducerBeam(model, self, folders)


@dataclass(frozen=True)
class LanguageMethod(Method):
    """A method that tells a multilingual model the language."""

    language: str | None = option(
        None,
        "Language for Whisper, such as zh or german, or auto to detect it. (default: that of "
        "fine-tuning or of the corpus, or else auto)",
    )


@dataclass(frozen=True)
class WhisperGreedySearch(LanguageMethod):
    """Whisper's greedy search."""

    name, head = "whisper-greedy-search", "whisper"

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.whisper.search import WhisperSearch

        return WhisperSearch(model, self)


@dataclass(frozen=True)
class WhisperBeamSearch(WhisperGreedySearch, NbestMethod):
    """Whisper's beam search."""

    name = "whisper-beam-search"
    beam_size: int = option(5, "Beam size.", at_least=1, at_most=MAX_BEAM_SIZE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "beam_size" in self.given:
            check_nbest(self.nbest or 1, self.beam_size)

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.whisper.search import WhisperSearch

        return WhisperSearch(model, self, max(self.beam_size, self.nbest or 1))


@dataclass(frozen=True)
class HeadGreedySearch(Method):
    """Greedy search by the model's main head, whichever that is."""

    name = "head-greedy-search"

    def open(self, model: AcousticModel, folders: SearchFolders) -> Search:
        from nunatak.decoding.head_greedy import HeadGreedy

        return HeadGreedy(model, self)


GRAPH_METHODS: Mapping[str, type[K2Method]] = {
    kind.name: kind
    for kind in (CtcDecoding, OneBest, Nbest, NbestRescoring, LatticeRescoring, NbestOracle)
}
METHODS: tuple[type[Method], ...] = (
    CtcBeamSearch,
    *GRAPH_METHODS.values(),
    AttentionDecoder,
    TransducerGreedySearch,
    ModifiedBeamSearch,
    WhisperGreedySearch,
    WhisperBeamSearch,
    HeadGreedySearch,
)
