"""The ONNX graphs of one streaming step, for sherpa-onnx's online recognisers.

sherpa-onnx knows a fixed list of architectures. It shapes their states from a file's metadata,
starts them at zero and carries them from step to step, but never looks inside. So each graph here
declares the architecture with the simplest states, folds our caches into the first of them, and
hands the others back unchanged.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.inference.export.onnx_model import Graph, Inputs, Pairs, RunOnnx
from nunatak.inference.export.whole_graphs import Part, gliding_tones, model_facts
from nunatak.models.encoders.base import Chunks
from nunatak.models.heads.base import OnnxExport
from nunatak.tasks.asr.task import AsrTask

_FOLD = 1024  # The caches are folded into lines of this many values.
_ROWS = -1  # Marks the batch axis in a state's shape.


class _Interface(NamedTuple):
    """How sherpa-onnx calls one kind of streaming model."""

    states: dict[str, tuple[int, ...]]  # All float32. The first holds our caches.
    returns_count: bool  # The last input counts frames. Only some architectures hand it back.
    metadata: dict[str, Any]


def _conformer(lines: int) -> _Interface:
    sizes = {"num_encoder_layers": 1, "left_context": lines, "encoder_dim": _FOLD}
    return _Interface(
        states={"caches": (1, lines, _ROWS, _FOLD), "unused": (1, 1, _ROWS, _FOLD)},
        returns_count=False,
        metadata={"cnn_module_kernel": 2, "pad_length": 0, **sizes},
    )


def _zipformer2(lines: int) -> _Interface:
    unused = [(1, _ROWS, lines, 3), (lines, _ROWS, 1), (lines, _ROWS, 1)]
    unused += [(_ROWS, 4, 1), (_ROWS, 4, 1), (_ROWS, 128, 3, 19)]
    sizes = {"left_context_len": lines, "query_head_dims": _FOLD, "encoder_dims": 4}
    sizes |= {"num_encoder_layers": 1, "num_heads": 1, "value_head_dims": 1}
    return _Interface(
        states={"caches": (lines, _ROWS, _FOLD)} | {f"unused_{n}": s for n, s in enumerate(unused)},
        returns_count=True,
        metadata={"cnn_module_kernels": 3, **sizes},
    )


_INTERFACES = {"conformer": _conformer, "zipformer2": _zipformer2}  # by sherpa-onnx's model_type


def live_graph(task: AsrTask, export: OnnxExport, chunks: Chunks) -> Graph:
    """One step of the encoder and a head's per-frame part. The mask must match `chunks`."""
    model_type, output = export.model_types["chunks"], export.outputs[0]
    model: Any = task.model
    size, width = model.encoder.initial_state(chunks).size(1), chunks.shift + chunks.lookahead
    interface = _INTERFACES[model_type](-(-size // _FOLD))
    folded = interface.states["caches"]
    rows_axis = folded.index(_ROWS)

    def step(x: Tensor, caches: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        *unused, count = others
        state = caches.movedim(rows_axis, 0).flatten(1)
        # The count is of no use here, but torch would drop an input that nothing reads.
        outputs, state = model.forward_chunks(x, 0 * count + width, state, chunks)
        state = F.pad(state, (0, -size % _FOLD)).reshape(-1, *(n for n in folded if n != _ROWS))
        results = export.read(outputs), state.movedim(0, rows_axis), *unused
        return (*results, count + chunks.shift) if interface.returns_count else results

    def first_inputs(features: Tensor) -> Inputs:
        rows = len(features)
        states = {
            name: torch.zeros([rows if n == _ROWS else n for n in shape])
            for name, shape in interface.states.items()
        }
        return {"x": features[:, :width], **states, "count": torch.zeros(rows, dtype=torch.long)}

    def both_outputs(run: RunOnnx) -> Pairs:
        """Steps from empty caches until after they are full, against simulated streaming."""
        steps = chunks.left_frames // chunks.size + 3
        for rows in (1, 3):
            whole = gliding_tones(task, [steps * chunks.shift + chunks.lookahead] * rows)
            inputs, found = first_inputs(whole["x"]), []
            for start in range(0, steps * chunks.shift, chunks.shift):
                chunk, inputs["caches"], *_ = run(
                    inputs | {"x": whole["x"][:, start : start + width]}
                )
                found.append(chunk)
            joined, wanted = torch.cat(found, dim=1), export.read(model(*whole.values())._asdict())
            yield from zip(joined, wanted[:, : joined.size(1)], strict=True)

    inputs = first_inputs(gliding_tones(task, (width, width))["x"])
    axes = {name: {shape.index(_ROWS): "N"} for name, shape in interface.states.items()}
    axes |= {"count": {0: "N"}} if interface.returns_count else {}
    new_axes = {f"new_{name}": each for name, each in axes.items()}
    timing = {"model_type": model_type, "T": width, "decode_chunk_len": chunks.shift}
    limits = {"chunk_size": chunks.size, "left_context_frames": chunks.left_frames}
    return Graph(
        name=export.name,
        module=Part(model, step),
        inputs=inputs,
        outputs=[output, *new_axes],
        free_axes=axes | new_axes | {name: {0: "N"} for name in ("x", "count", output)},
        metadata=model_facts(task) | interface.metadata | timing | limits,
        both_outputs=both_outputs,
        gives_tokens=export.gives_tokens,
    )
