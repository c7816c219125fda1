"""The table of searches that each kind of head provides, by the name that --method gives."""

from collections.abc import Callable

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
from nunatak.errors import UserError

SEARCHES: dict[str, dict[str, Callable[[AcousticModel, SearchConfig, SearchFolders], Search]]] = {
    "ctc": {
        **dict.fromkeys(GRAPH_METHODS, ThroughGraph),
        "ctc-decoding": open_best_path,
        "ctc-beam-search": PrefixBeam,
    },
    "attention": {"attention-decoder": AttentionRescoring},
}
_WITHOUT_HEAD = {
    "ctc": "no CTC output",
    "attention": "no attention decoder. Train with --att-rate 0.3",
}


def open_search(model: AcousticModel, config: SearchConfig, folders: SearchFolders) -> Search:
    """The search that `config` names, which must have been through `SearchConfig.for_method`."""
    head = next(head for head, searches in SEARCHES.items() if config.method in searches)
    if head not in model.task.model.heads:
        methods = ", ".join(method for head in model.task.model.heads for method in SEARCHES[head])
        raise UserError(
            f"{model.path} has {_WITHOUT_HEAD[head]}, or give --method one of: {methods}."
        )
    return SEARCHES[head][config.method](model, config, folders)
