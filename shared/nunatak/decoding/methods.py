"""The table of searches that each kind of head provides, by the name that --method gives."""

from collections.abc import Callable
from dataclasses import replace

from nunatak.decoding.config import SearchConfig
from nunatak.decoding.ctc.searches import (
    AttentionRescoring,
    PrefixBeam,
    ThroughGraph,
    open_best_path,
)
from nunatak.decoding.graph.search import GRAPH_METHODS
from nunatak.decoding.model import AcousticModel
from nunatak.decoding.search import Search, SearchFolders
from nunatak.decoding.transducer.beam_search import TransducerBeam
from nunatak.decoding.transducer.greedy import TransducerGreedy
from nunatak.errors import UserError

SEARCHES: dict[str, dict[str, Callable[[AcousticModel, SearchConfig, SearchFolders], Search]]] = {
    "ctc": {
        **dict.fromkeys(GRAPH_METHODS, ThroughGraph),
        "ctc-decoding": open_best_path,
        "ctc-beam-search": PrefixBeam,
    },
    "attention": {"attention-decoder": AttentionRescoring},
    "transducer": {"greedy_search": TransducerGreedy, "modified_beam_search": TransducerBeam},
}
_WITHOUT_HEAD = {
    "ctc": "no CTC output",
    "attention": "no attention decoder. Train with --att-rate 0.3",
    "transducer": "no transducer. Train with --use-transducer true",
}


def open_search(
    model: AcousticModel, config: SearchConfig, folders: SearchFolders, *, is_named: bool = True
) -> Search:
    """The search that `config` names, which must have been through `SearchConfig.for_method`.

    If the user has not named the method, a model with a transducer gets that one's greedy search.
    """
    is_default = not is_named and config.method == SearchConfig.method and not config.given()
    if is_default and "transducer" in model.task.model.heads:
        config = replace(config, method="greedy_search")
    head = next(head for head, searches in SEARCHES.items() if config.method in searches)
    if head not in model.task.model.heads:
        methods = ", ".join(method for head in model.task.model.heads for method in SEARCHES[head])
        raise UserError(
            f"{model.path} has {_WITHOUT_HEAD[head]}, or give --method one of: {methods}."
        )
    return SEARCHES[head][config.method](model, config, folders)
