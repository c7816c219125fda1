"""Decoding graphs (HLG), and the searches that k2 or kaldi-decoder runs on them."""

from nunatak.decoding.graph.build import build_graph, cached_graph
from nunatak.decoding.graph.options import GraphOptions
from nunatak.decoding.graph.search import (
    GRAPH_METHODS,
    GraphSearch,
    open_graph_search,
)

__all__ = [
    "GRAPH_METHODS",
    "GraphOptions",
    "GraphSearch",
    "build_graph",
    "cached_graph",
    "open_graph_search",
]
