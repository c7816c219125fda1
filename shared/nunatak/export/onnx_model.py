"""A CTC model as ONNX, with the inputs and outputs that sherpa-onnx expects."""

import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nunatak.audio.fbank import FRAMES_PER_SECOND, compute_fbank
from nunatak.errors import UserError, describe
from nunatak.files import writing_to
from nunatak.models.base import CtcModel
from nunatak.tasks.asr import AsrTask

TOLERANCE = 2e-3  # of a log-probability; more for large ones, in proportion
_OPSET = 17
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_TRACED_FRAMES = (83, 61)
_CHECKED_FRAMES = ((9,), (257, 130, 12), (1003,))


class Agreement(NamedTuple):
    """How well an ONNX model agrees with torch, over the frames of the test signals."""

    largest_difference: float  # of a log-probability
    same_best_token: float  # a share
    is_close: bool


class _FromFeatures(nn.Module):
    """The graph of a model on filterbanks: features and lengths in, and the same out."""

    def __init__(self, model: CtcModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(x, x_lens).log_probs, self.model.output_lengths(x_lens)


class _FromSamples(nn.Module):
    """The graph of a model on samples, which takes no padding."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.model.output(self.model.encoder.unpadded(x)).log_softmax(dim=-1),)


def require_packages() -> None:
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"an ONNX export needs {error.name}: pip install onnx onnxruntime"
        ) from None


def _graph(task: AsrTask) -> nn.Module:
    return (_FromSamples if task.features.takes_samples else _FromFeatures)(task.model).eval()


def _signals(task: AsrTask, frames: tuple[int, ...]) -> dict[str, Tensor]:
    """The graph's inputs for gliding tones in noise, so many frames long."""
    rate, rng, signals = task.features.sample_rate, np.random.default_rng(0), []
    for count in frames:
        seconds = np.arange(count * rate // FRAMES_PER_SECOND) / rate
        phase = 2 * np.pi * 140 * seconds + 30 * np.sin(9 * seconds)
        voice = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(7 * seconds) ** 2
        signals.append((0.1 * voice + rng.normal(0, 0.003, len(seconds))).astype(np.float32))
    if task.features.takes_samples:
        return {"x": pad_sequence([*map(torch.from_numpy, signals)], batch_first=True)}
    rows = [torch.from_numpy(compute_fbank(signal, task.features)) for signal in signals]
    # sherpa-onnx pads with this value.
    return {"x": pad_sequence(rows, True, -23.0), "x_lens": torch.tensor(frames)}


def to_onnx(task: AsrTask, checkpoint: Path) -> bytes:
    import onnx

    if sum(t.nbytes for t in task.model.state_dict().values()) > _MAX_BYTES:
        raise UserError(f"{checkpoint}: an ONNX file holds 2 GB. Use --format safetensors.")
    inputs, buffer = _signals(task, _TRACED_FRAMES), io.BytesIO()
    outputs = ["log_probs", "log_probs_len"][: len(inputs)]
    axes = {name: {0: "N"} for name in [*inputs, *outputs]}
    axes["x"][1], axes["log_probs"][1] = "T", "T_out"
    try:
        # Tracing keeps a recurrent layer's length free. Its warnings are what `compare` tests.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                _graph(task),
                tuple(inputs.values()),
                buffer,  # type: ignore[arg-type]
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,
            )
    except RuntimeError as error:
        raise UserError(
            f"{checkpoint}: torch cannot write this model as ONNX ({describe(error)}). "
            "Use --format safetensors."
        ) from None
    model = onnx.load_from_string(buffer.getvalue())
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = task.tokenizer.vocab_size
    facts = {
        "model_type": "omnilingual-asr" if task.features.takes_samples else "zipformer2_ctc",
        "architecture": task.model.config.model.rpartition(":")[2],
        "sample_rate": task.features.sample_rate,
        "feature_dim": task.features.num_mel_bins,
        "vocab_size": task.tokenizer.vocab_size,
    }
    onnx.helper.set_model_props(model, {name: str(value) for name, value in facts.items()})
    return model.SerializeToString()


def to_int8(model: bytes) -> bytes:
    """The weights of matrix products in 8 bits. Convolutions would only get slower."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # it advises steps that are for static quantisation
    try:
        with tempfile.TemporaryDirectory() as folder, writing_to(tempfile.gettempdir()):
            path = Path(folder, "model.onnx")
            # With 7 of the bits, sums cannot saturate on processors without VNNI.
            quantize_dynamic(
                onnx.load_from_string(model), path, ["MatMul"], per_channel=True, reduce_range=True
            )
            return path.read_bytes()
    finally:
        logging.disable(logging.NOTSET)


def _both_outputs(task: AsrTask, model: bytes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each test signal's log-probabilities from onnxruntime, and from torch."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    for frames in _CHECKED_FRAMES:
        inputs = _signals(task, frames)
        found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        with torch.no_grad():
            wanted = [tensor.numpy() for tensor in _graph(task)(*inputs.values())]
        if found[0].shape != wanted[0].shape or not np.array_equal(found[1:], wanted[1:]):
            raise ValueError("the lengths differ")
        for row in range(len(frames)):
            length = wanted[1][row] if wanted[1:] else None
            yield found[0][row, :length], wanted[0][row, :length]


def compare(task: AsrTask, model: bytes, checkpoint: Path) -> Agreement:
    """On other batch sizes and lengths than were traced."""
    try:
        found, wanted = map(np.concatenate, zip(*_both_outputs(task, model), strict=True))
    except Exception as error:  # onnxruntime's errors share no other base
        raise UserError(
            f"{checkpoint}: as ONNX this model fails on another batch size or length "
            f"({describe(error)}). Use --format safetensors."
        ) from None
    return Agreement(
        float(np.abs(found - wanted).max()),
        float((found.argmax(axis=1) == wanted.argmax(axis=1)).mean()),
        np.allclose(found, wanted, rtol=TOLERANCE / 10, atol=TOLERANCE),
    )
