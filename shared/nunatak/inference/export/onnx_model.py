"""Writing one part of a model as ONNX, in float32 or int8, and comparing it with torch."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nunatak.errors import UserError, describe

Inputs = dict[str, Tensor]
RunOnnx = Callable[[Inputs], list[Tensor]]
# Each pair has (frames, values) from onnxruntime, and the same from torch.
Pairs = Iterator[tuple[Tensor, Tensor]]

TOLERANCE = 2e-3  # of an output, such as a log-probability; more for large ones, in proportion
_OPSET = 17
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


@dataclass(frozen=True, kw_only=True)
class Graph:
    """What goes into one ONNX file."""

    name: str  # The file's name, without `.onnx`.
    module: nn.Module
    inputs: Inputs  # For tracing.
    outputs: list[str]
    free_axes: dict[str, dict[int, str]]  # The dynamic axes.
    metadata: Mapping[str, Any]
    # Runs the file on other batch sizes and lengths than were traced.
    both_outputs: Callable[[RunOnnx], Pairs]
    gives_tokens: bool = True  # If so, the last axis of the first output is the vocabulary.


class OnnxFiles(NamedTuple):
    """All that a model's ONNX export holds."""

    graphs: list[Graph]
    tokens: str  # The content of tokens.txt.
    calls: list[str]  # Those that open the files in sherpa-onnx.


class Agreement(NamedTuple):
    """How well an ONNX model agrees with torch, over the frames of the test signals."""

    largest_difference: float
    same_best_token: float  # a fraction
    relative_error: float  # the root mean square of the difference, over that of the output
    is_close: bool


def require_packages() -> None:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"an ONNX export needs {error.name}: pip install onnx onnxruntime"
        ) from None


def to_onnx(graph: Graph, path: Path, checkpoint: Path) -> None:
    """Write `path`. Weights that are too large for one ONNX file go beside it, in NAME.data."""
    import onnx

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        model = _traced(graph, Path(folder, path.name), checkpoint)
    is_large = sum(t.nbytes for t in graph.module.state_dict().values()) > _MAX_BYTES
    onnx.save_model(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


def _traced(graph: Graph, path: Path, checkpoint: Path) -> Any:
    """For a large model, torch writes a file for each tensor beside `path`."""
    import onnx

    try:
        # Tracing keeps a recurrent layer's length free. Its warnings are what `compare` tests.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                graph.module.eval(),
                tuple(graph.inputs.values()),
                str(path),
                input_names=list(graph.inputs),
                output_names=graph.outputs,
                dynamic_axes=graph.free_axes,
                opset_version=_OPSET,
                dynamo=False,
            )
            width = graph.module(*graph.inputs.values())[0].size(-1)
    except RuntimeError as error:
        raise UserError(
            f"{checkpoint}: torch cannot write this model as ONNX ({describe(error)}). "
            "Use --format safetensors."
        ) from None
    model = onnx.load_model(path)
    # sherpa-onnx reads the vocabulary's size from this axis, so it must be a number.
    model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = width
    onnx.helper.set_model_props(model, {name: str(value) for name, value in graph.metadata.items()})
    return model


def to_int8(source: Path, target: Path) -> None:
    """The weights of matrix products in 8 bits. Convolutions would only get slower."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # Its advice is for static quantisation.
    try:  # With 7 of the bits, sums cannot saturate on processors without VNNI.
        quantize_dynamic(source, target, ["MatMul"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(logging.NOTSET)


def compare(graph: Graph, model: Path, checkpoint: Path) -> Agreement:
    import onnxruntime

    def run(inputs: Inputs) -> list[Tensor]:
        arrays = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        return [*map(torch.from_numpy, arrays)]

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        with torch.no_grad():
            pairs = list(graph.both_outputs(run))
        if any(found.shape != wanted.shape for found, wanted in pairs):
            raise ValueError("the lengths differ")
    except Exception as error:  # onnxruntime's errors share no other base
        raise UserError(
            f"{checkpoint}: as ONNX this model fails on another batch size or length "
            f"({describe(error)}). Use --format safetensors."
        ) from None
    found, wanted = (torch.cat(side).numpy() for side in zip(*pairs, strict=True))
    return Agreement(
        largest_difference=float(np.abs(found - wanted).max()),
        same_best_token=float((found.argmax(axis=1) == wanted.argmax(axis=1)).mean()),
        relative_error=float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted)),
        is_close=np.allclose(found, wanted, rtol=TOLERANCE / 10, atol=TOLERANCE),
    )
