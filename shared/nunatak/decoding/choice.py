"""How --method and the model's heads choose a decoding method, and open its search."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nunatak.config import flag, from_keywords, option, options_of
from nunatak.decoding.config import Method, SearchFolders
from nunatak.decoding.methods import (
    METHODS,
    NEURAL_OPTIONS,
    NEURAL_SWITCHES,
    CtcBeamSearch,
    CtcDecoding,
    HeadGreedySearch,
    ModifiedBeamSearch,
    TransducerGreedySearch,
    WhisperBeamSearch,
    WhisperGreedySearch,
)
from nunatak.decoding.rescoring import Rescored
from nunatak.errors import UserError
from nunatak.runtime.user_code import import_file

if TYPE_CHECKING:
    from nunatak.decoding.model import AcousticModel
    from nunatak.decoding.search import Search

# Without --method, the first of these that decodes the model's main head.
_DEFAULTS: tuple[type[Method], ...] = (
    TransducerGreedySearch,
    CtcDecoding,
    WhisperGreedySearch,
    WhisperBeamSearch,
    HeadGreedySearch,
)
_HOW_TO_TRAIN = {
    "ctc": "no CTC output",
    "attention": "no attention decoder. Train with --att-rate 0.3",
    "whisper": "no Whisper decoder. Use a Whisper",
    "transducer": "no transducer. Train with --use-transducer true",
}


@dataclass(frozen=True)
class SearchConfig:
    """The decoding method."""

    method: str = option(
        CtcDecoding.name,
        f"One of {', '.join(kind.name for kind in METHODS)}, or the recipe's own. "
        "If unset, a model whose main head is not CTC gets that head's greedy search.",
    )


def search_groups(own: Sequence[type[Method]] = ()) -> tuple[type, ...]:
    """The option groups of --method and of every method, with a recipe's `own`."""
    names = {kind.name for kind in METHODS}
    for kind in own:
        is_record = issubclass(kind, Method) and "__dataclass_fields__" in vars(kind)
        if not (is_record and kind.heads() and hasattr(kind, "name")) or kind.name in names:
            raise UserError(
                f"the decoding method {kind.__name__} must be a frozen dataclass that extends "
                "nunatak.Method, with a `head` and a new `name`. See docs/reference/new-search.md."
            )
        names.add(kind.name)
    return SearchConfig, *METHODS, *own


def recipe_methods(recipe: Path | None) -> Sequence[type[Method]]:
    """The list `METHODS` of a recipe's decode.py, which this imports."""
    if recipe is None or not (recipe / "decode.py").is_file():
        return ()
    return getattr(import_file((recipe / "decode.py").resolve()), "METHODS", ())


def choose_methods(
    values: Mapping[str, Any], flags: Collection[str], own: Sequence[type[Method]] = ()
) -> list[Method]:
    """The method that --method names, or else each head's default, for `open_search` to pick from.

    `values` is what configs and flags set, and `flags` names the latter. One config serves every
    method, so only a flag is refused if the method would ignore it.
    """
    reads = {kind: options_of([kind]).keys() for kind in (*METHODS, *own)}
    given = {
        k: v for k, v in values.items() if v is not None and any(k in r for r in reads.values())
    }
    name, flagged = values.get("method") or SearchConfig.method, given.keys() & {*flags}
    named = next((kind for kind in reads if kind.name.lower() == name.lower()), None)
    if named is None:
        known = ", ".join(kind.name for kind in reads)
        hint = "" if own else " For a recipe's own method, give --recipe."
        raise UserError(f"--method is {name!r}. Use one of: {known}.{hint}")
    kinds: Sequence[type[Method]] = [named]
    if named is CtcDecoding and "method" not in flags:
        kinds = _DEFAULTS
        if "neural_lm" in given or flagged & (NEURAL_OPTIONS | NEURAL_SWITCHES):
            named, kinds = CtcBeamSearch, [WhisperBeamSearch, ModifiedBeamSearch, CtcBeamSearch]
    if not (kinds := [kind for kind in kinds if flagged <= reads[kind]]):
        unread = min(flagged - reads[named])
        raise UserError(
            f"--method {named.name} does not use {flag(unread)}. Leave the flag out, or give "
            f"--method one of: {', '.join(kind.name for kind in reads if unread in reads[kind])}."
        )
    # Methods share flags, and the parser checked each against its first declaration only.
    checked = (from_keywords([k], {n: given[n] for n in given.keys() & reads[k]}) for k in kinds)
    return [kind.configured(each, flagged) for kind, each in zip(kinds, checked, strict=True)]


def open_search(model: AcousticModel, methods: Sequence[Method], folders: SearchFolders) -> Search:
    """Open one of `methods` with its rescorers: if possible, one for the model's main head."""
    heads, main = set(model.heads), model.task.model.main_head.name
    for method in sorted(methods, key=lambda each: main not in (each.heads() or [main])):
        if heads.issuperset(method.heads()):
            search, rescorers = method.open(model, folders), method.rescorers(model)
            return Rescored(search, rescorers) if rescorers else search
    kinds = [kind for kind in METHODS if heads.issuperset(kind.heads())]
    for name in sorted(methods[-1].given) if methods[-1].heads() == ["whisper"] else ():
        readers = ", ".join(kind.name for kind in kinds if name in options_of([kind]))
        raise UserError(
            f"{model.path} is no Whisper, and its greedy search does not use {flag(name)}. Leave "
            f"the flag out{readers and f', or give --method one of: {readers}'}."
        )
    missing = min(set(methods[-1].heads()) - heads)
    usable = ", ".join(kind.name for kind in kinds)
    lacks = _HOW_TO_TRAIN.get(missing, f"no {missing} head")
    raise UserError(f"{model.path} has {lacks}, or give --method one of: {usable}.")
