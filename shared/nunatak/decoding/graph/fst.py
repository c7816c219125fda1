"""Transducers as arrays, stored in OpenFst's `const` format.

kaldifst reaches arcs one Python call at a time, which is too slow for millions. The format is two
flat tables, so numpy, kaldifst and kaldi-decoder can all read the same file at once.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nunatak.errors import UserError
from nunatak.files import atomic_write

Array = NDArray[Any]

# Costs are negated natural logs, and label 0 is epsilon.
_ARC = np.dtype([("input", "<i4"), ("output", "<i4"), ("cost", "<f4"), ("target", "<i4")])
_STATE = np.dtype([("final", "<f4"), ("first", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4", 2)])
# Magic number, FST type, arc type, version, and flags that say "no symbol tables, no padding".
_SIGNATURE = struct.pack("<ii5si8sii", 0x7EB2FDD6, 5, b"const", 8, b"standard", 2, 0)
_SIZES = struct.Struct("<Qqqq")  # properties, start state, states, arcs
_IS_EXPANDED = 1  # the one property that OpenFst cannot work out for itself


@dataclass(frozen=True)
class Fst:
    """A weighted finite-state transducer, as a table of states and a table of arcs."""

    start: int
    finals: Array  # (states,), infinite where a state is not final
    degrees: Array  # (states,), how many arcs leave each
    arcs: Array  # (arcs,) with the fields of _ARC, ordered by source state

    @classmethod
    def from_arcs(cls, finals: Array, *groups: tuple[ArrayLike, ...]) -> "Fst":
        """Build a transducer from groups of arcs, each (sources, inputs, outputs, costs, targets).

        A scalar in a group applies to all of its arcs. State 0 is the start, as k2 requires.
        """
        columns = list(zip(*(np.broadcast_arrays(*group) for group in groups), strict=True))
        sources = np.concatenate(columns[0], axis=None, dtype=np.int32, casting="unsafe")
        order = np.argsort(sources, kind="stable")
        arcs = np.empty(len(order), _ARC)
        for name, parts in zip(("input", "output", "cost", "target"), columns[1:], strict=True):
            arcs[name] = np.concatenate(parts, axis=None, dtype=_ARC[name], casting="unsafe")[order]
        return cls(0, finals.astype(np.float32), np.bincount(sources, minlength=len(finals)), arcs)

    @property
    def sources(self) -> Array:
        return np.repeat(np.arange(len(self.finals), dtype=np.int32), self.degrees)


def write_fst(fst: Fst, path: Path) -> None:
    states = np.zeros(len(fst.finals), _STATE)
    states["final"], states["arcs"] = fst.finals, fst.degrees
    states["first"] = np.cumsum(fst.degrees) - fst.degrees
    sources = fst.sources
    for side, name in enumerate(("input", "output")):
        epsilons = sources[fst.arcs[name] == 0]
        states["epsilons"][:, side] = np.bincount(epsilons, minlength=len(states))
    with atomic_write(path) as file:
        file.write(_SIGNATURE + _SIZES.pack(_IS_EXPANDED, fst.start, len(states), len(fst.arcs)))
        file.write(states.data)
        file.write(fst.arcs.data)


def read_fst(path: Path, *, inputs: range, outputs: range) -> Fst:
    """Map a file into memory, and refuse any damage that would crash k2 or kaldi-decoder.

    `inputs` and `outputs` are the labels that its arcs may have.
    """
    damaged = UserError(f"{path}: the graph is damaged. Delete its folder to have it built again.")
    offset = len(_SIGNATURE) + _SIZES.size
    with path.open("rb") as file:
        header = file.read(offset)
    if len(header) < offset or not header.startswith(_SIGNATURE):
        raise damaged
    _, start, num_states, num_arcs = _SIZES.unpack_from(header, len(_SIGNATURE))
    arcs_offset = offset + num_states * _STATE.itemsize
    size = arcs_offset + num_arcs * _ARC.itemsize
    if not 0 <= start < num_states or num_arcs < 1 or size != path.stat().st_size:
        raise damaged
    states = np.asarray(np.memmap(path, _STATE, "r", offset, num_states))
    arcs = np.asarray(np.memmap(path, _ARC, "r", arcs_offset, num_arcs))
    degrees = states["arcs"].astype(np.int64)
    limits = {"input": inputs, "output": outputs, "target": range(num_states)}
    if not (
        degrees.sum() == num_arcs
        and np.array_equal(states["first"], np.cumsum(degrees) - degrees)
        and np.isfinite(arcs["cost"]).all()
        and all(int(f(arcs[name])) in limits[name] for name in limits for f in (np.min, np.max))
    ):
        raise damaged
    return Fst(start=start, finals=states["final"], degrees=degrees, arcs=arcs)


def find(sorted_keys: Array, keys: Array) -> Array:
    """The index of each key in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    places = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[places] == keys, places, -1)
