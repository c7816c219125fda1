"""The ONNX graphs of one live step, for sherpa-onnx's online recognisers.

sherpa-onnx knows a fixed list of architectures. It shapes their states from a file's metadata,
starts them at zero and carries them from step to step, but never looks inside. So each graph here
declares the architecture with the simplest states, folds our caches into the first of them, and
hands the others back unchanged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nunatak.inference.export.onnx_model import Graph, Inputs, Pairs, RunOnnx
from nunatak.inference.export.whole_graphs import Part, gliding_tones, model_facts
from nunatak.models.encoders.base import Chunks
from nunatak.tasks.asr.task import AsrTask

_FOLD = 1024  # The caches are folded into lines of so many values.
_ROWS = -1  # In a state's shape, this marks the axis of the streams.


class _Interface(NamedTuple):
    """How sherpa-onnx calls one kind of streaming model."""

    name: str
    output: str
    states: dict[str, tuple[int, ...]]  # These are float32, and the first holds our caches.
    returns_count: bool  # The last input counts frames. Only some architectures hand it back.
    metadata: dict[str, Any]


def _for_transducer(lines: int) -> _Interface:
    sizes = {"num_encoder_layers": 1, "left_context": lines, "encoder_dim": _FOLD}
    return _Interface(
        name="encoder",
        output="encoder_out",
        states={"caches": (1, lines, _ROWS, _FOLD), "unused": (1, 1, _ROWS, _FOLD)},
        returns_count=False,
        metadata={"model_type": "conformer", "cnn_module_kernel": 2, "pad_length": 0, **sizes},
    )


def _for_ctc(lines: int) -> _Interface:
    unused = [(1, _ROWS, lines, 3), (lines, _ROWS, 1), (lines, _ROWS, 1)]
    unused += [(_ROWS, 4, 1), (_ROWS, 4, 1), (_ROWS, 128, 3, 19)]
    sizes = {"left_context_len": lines, "query_head_dims": _FOLD, "encoder_dims": 4}
    sizes |= {"num_encoder_layers": 1, "num_heads": 1, "value_head_dims": 1}
    return _Interface(
        name="model",
        output="log_probs",
        states={"caches": (lines, _ROWS, _FOLD)} | {f"unused_{n}": s for n, s in enumerate(unused)},
        returns_count=True,
        metadata={"model_type": "zipformer2", "cnn_module_kernels": 3, **sizes},
    )


def _graph(
    task: AsrTask, chunks: Chunks, kind: Callable[[int], _Interface], read: Callable[..., Tensor]
) -> Graph:
    """`read` picks the graph's output from the model's, which it takes by their names."""
    model: Any = task.model
    size, width = model.encoder.initial_state(chunks).size(1), chunks.shift + chunks.lookahead
    interface = kind(-(-size // _FOLD))
    folded = interface.states["caches"]
    rows_axis = folded.index(_ROWS)

    def step(x: Tensor, caches: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        *unused, count = others
        state = caches.movedim(rows_axis, 0).flatten(1)
        # The count is of no use here, but torch would drop an input that nothing reads.
        outputs, state = model.forward_chunks(x, 0 * count + width, state, chunks)
        state = F.pad(state, (0, -size % _FOLD)).reshape(-1, *(n for n in folded if n != _ROWS))
        results = read(**outputs), state.movedim(0, rows_axis), *unused
        return (*results, count + chunks.shift) if interface.returns_count else results

    def first_inputs(features: Tensor) -> Inputs:
        rows = len(features)
        states = {
            name: torch.zeros([rows if n == _ROWS else n for n in shape])
            for name, shape in interface.states.items()
        }
        return {"x": features[:, :width], **states, "count": torch.zeros(rows, dtype=torch.long)}

    def both_outputs(run: RunOnnx) -> Pairs:
        """Steps from empty caches until after they are full, against the simulating mask."""
        steps = chunks.left_frames // chunks.size + 3
        for rows in (1, 3):
            whole = gliding_tones(task, [steps * chunks.shift + chunks.lookahead] * rows)
            inputs, found = first_inputs(whole["x"]), []
            for start in range(0, steps * chunks.shift, chunks.shift):
                output, inputs["caches"], *_ = run(
                    inputs | {"x": whole["x"][:, start : start + width]}
                )
                found.append(output)
            joined, encoded = torch.cat(found, dim=1), model(*whole.values())
            wanted = read(hidden=encoded.hidden, log_probs=encoded.log_probs)
            yield from zip(joined, wanted[:, : joined.size(1)], strict=True)

    inputs = first_inputs(gliding_tones(task, (width, width))["x"])
    axes = {name: {shape.index(_ROWS): "N"} for name, shape in interface.states.items()}
    axes |= {"count": {0: "N"}} if interface.returns_count else {}
    new_axes = {f"new_{name}": each for name, each in axes.items()}
    timing = {"T": width, "decode_chunk_len": chunks.shift}
    limits = {"chunk_size": chunks.size, "left_context_frames": chunks.left_frames}
    return Graph(
        name=interface.name,
        module=Part(model, step),
        inputs=inputs,
        outputs=[interface.output, *new_axes],
        free_axes=axes | new_axes | {name: {0: "N"} for name in ("x", "count", interface.output)},
        metadata=model_facts(task) | interface.metadata | timing | limits,
        both_outputs=both_outputs,
        gives_tokens=kind is _for_ctc,
    )


def live_graphs(task: AsrTask, chunks: Chunks) -> list[Graph]:
    """`model` for a CTC output, and `encoder` for a transducer. The mask must match `chunks`."""
    graphs = []
    if "ctc" in task.model.heads:
        graphs.append(_graph(task, chunks, _for_ctc, lambda hidden, log_probs: log_probs))
    if head := task.transducer:
        graphs.append(
            _graph(task, chunks, _for_transducer, lambda hidden, **_: head.project_frames(hidden))
        )
    return graphs
