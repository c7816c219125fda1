"""The options of a search, and which method reads which."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from nunatak.config import flag, option
from nunatak.errors import UserError

Method = Literal[
    "ctc-decoding",
    "ctc-beam-search",
    "1best",
    "nbest",
    "nbest-rescoring",
    "whole-lattice-rescoring",
    "attention-decoder",
    "nbest-oracle",
    "greedy_search",
    "modified_beam_search",
    "rnn-lm",
]

BEAM_ONLY = {"beam_size", "length_bonus", "hotwords", "hotword_boost"}
LATTICE_ONLY = {"k2_python", "nbest_scale", "search_beam"}
_LM = {"lm", "lm_dir", "lm_scale"}
_GRAPH = _LM | {"k2_python", "search_beam"}
_PATHS = _GRAPH | {"num_paths", "nbest_scale", "nbest"}
# These are the options that each method reads.
READS: dict[str, set[str]] = {
    "ctc-decoding": {"k2_python"},
    "ctc-beam-search": _LM | BEAM_ONLY | {"nbest"},
    "1best": _GRAPH,
    "nbest": _PATHS,
    "nbest-rescoring": _PATHS | {"rescoring_lm"},
    "whole-lattice-rescoring": _GRAPH | {"rescoring_lm"},
    "attention-decoder": _PATHS | BEAM_ONLY | {"attention_scale"},
    "nbest-oracle": _PATHS,
    "greedy_search": {"blank_penalty"},
    "modified_beam_search": _LM | BEAM_ONLY | {"nbest", "blank_penalty", "length_norm"},
}


@dataclass(frozen=True)
class SearchConfig:
    """The search."""

    method: Method = option(
        "ctc-decoding", "The search. A transducer's default is greedy_search. See docs/decoding.md."
    )
    lm: Path | None = option(None, "A language model, as an ARPA file that may be compressed.")
    lm_dir: Path | None = option(None, "The folder of stage 2's language model, such as data/lm.")
    rescoring_lm: Path | None = option(None, "The second ARPA file of the rescoring methods.")
    lm_scale: float | None = option(None, "The language model's weight.", at_least=0, at_most=100)
    length_bonus: float | None = option(
        None, "The beam search adds this for each word or token.", at_least=-100, at_most=100
    )
    attention_scale: float | None = option(None, "The attention decoder's weight.", at_least=0)
    blank_penalty: float | None = option(
        None,
        "Lower a transducer's blank by this, so that it drops fewer words.",
        at_least=0,
        at_most=100,
    )
    length_norm: bool | None = option(
        None, "Rank a transducer's final hypotheses by their score per token, as icefall does."
    )
    beam_size: int | None = option(
        None,
        "Keep so many hypotheses, not 8 for CTC and 4 for a transducer.",
        at_least=1,
        at_most=1024,
    )
    nbest: int | None = option(None, "Also write up to so many hypotheses.", at_least=1)
    hotwords: Path | None = option(None, "A file of phrases to favour, one on each line.")
    hotword_boost: float | None = option(
        None, "Add this, not 1.5, for each token of a hotword.", at_least=-100, at_most=100
    )
    num_paths: int | None = option(
        None, "Draw so many paths from a lattice, not 100.", at_least=1, at_most=10_000
    )
    nbest_scale: float | None = option(
        None, "Scale a lattice's scores by this, not 0.5, as paths are drawn.", at_least=0
    )
    search_beam: float | None = option(None, "Prune a graph at this beam, not 20.", at_least=0.01)
    k2_python: Path | None = option(None, "Run k2 under this Python.", scope="host")

    def given(self) -> set[str]:
        return {f.name for f in fields(self) if getattr(self, f.name) is not None} - {"method"}

    def for_method(self, flags: Collection[str]) -> "SearchConfig":
        """Refuse any of `flags` that the method would ignore, and drop such values of a config."""
        if self.method == "rnn-lm":
            raise UserError(
                "--method rnn-lm needs a neural language model, which nunatak does not train or "
                "load. Use attention-decoder, or ctc-beam-search with an n-gram (--lm)."
            )
        if "blank_penalty" in flags and "method" not in flags and self.method == "ctc-decoding":
            return replace(self, method="greedy_search").for_method(flags)
        unread = self.given() - READS[self.method]
        if refused := sorted(unread.intersection(flags)):
            name = refused[0]
            readers = ", ".join(method for method, names in READS.items() if name in names)
            raise UserError(
                f"--method {self.method} does not use {flag(name)}. Leave the flag out, or give "
                f"--method one of: {readers}."
            )
        if self.method == "ctc-decoding" and "k2_python" not in flags:
            unread.add("k2_python")  # A config names k2 for lattices, and it slows this search.
        config = replace(self, **dict.fromkeys(unread))  # type: ignore[arg-type]
        if config.hotword_boost is not None and config.hotwords is None:
            raise UserError("--hotword-boost needs --hotwords FILE, a file of phrases.")
        if "lm" in flags and "lm_dir" in flags:
            raise UserError("--lm and --lm-dir both name the language model. Leave one out.")
        return replace(config, lm=None) if "lm_dir" in flags else config


@dataclass(frozen=True)
class DecodeConfig:
    """The sets to decode."""

    test_sets: tuple[str, ...] = option((), "The parts to decode. The default is dev, then test.")
    batch_size: int | None = option(
        None, "The utterances in a batch, in place of --max-duration.", at_least=1, scope="host"
    )
    tune_duration: float = option(
        7200.0, "Tune the scales that are not given on at most so many seconds of dev.", at_least=1
    )


@dataclass(frozen=True)
class ChunkConfig:
    """The chunks of a causal model."""

    # `or_list` lets a config hold train.py's lists of the same names.
    chunk_size: int | None = option(
        None,
        "Let the model hear chunks of so many frames of 20 ms. -1 is no limit. The default is the "
        "largest that it was trained with, and for live audio the smallest.",
        at_least=-1,
        or_list=True,
    )
    left_context_frames: int | None = option(
        None,
        "Let attention see so many frames before a chunk. The default is the most that it was "
        "trained with, short of no limit.",
        at_least=-1,
        or_list=True,
    )

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "ChunkConfig":
        values = {each.name: flags.get(each.name) for each in fields(cls)}
        for name, value in values.items():
            if isinstance(value, tuple):
                raise UserError(f"decoding takes one value for {flag(name)}. Choose one.")
        return cls(**values)

    @property
    def limits(self) -> tuple[int | None, int | None]:
        return self.chunk_size, self.left_context_frames
