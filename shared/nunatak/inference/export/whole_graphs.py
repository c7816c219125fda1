"""The ONNX graphs for whole utterances, with the inputs and outputs that sherpa-onnx expects."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.inference.export.onnx_model import Graph, Inputs, Pairs, RunOnnx
from nunatak.models.heads.base import OnnxExport, OnnxInput, OnnxStep
from nunatak.models.pretrained.family import EncodeSamples
from nunatak.tasks.asr.task import AsrTask

_TRACED_FRAMES = (83, 61)
_CHECKED_FRAMES = ((9,), (257, 130, 12), (1003,))
_SHERPA_PADDING = -23.0
_LONG_INPUT = 60_000  # frames


class Part(nn.Module):
    """A function of a model's weights, as a module that torch can trace."""

    def __init__(self, weights: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.weights, self._function = weights, function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._function(*inputs)


def gliding_tones(task: AsrTask, frames: Sequence[int], *, as_samples: bool = False) -> Inputs:
    """Padded test inputs of the given lengths: harmonic tones in noise."""
    rate, rng, signals = task.features.sample_rate, np.random.default_rng(0), []
    for count in frames:
        seconds = np.arange(count * rate // FRAMES_PER_SECOND) / rate
        phase = 2 * np.pi * 140 * seconds + 30 * np.sin(9 * seconds)
        voice = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(7 * seconds) ** 2
        signals.append((0.1 * voice + rng.normal(0, 0.003, len(seconds))).astype(np.float32))
    if as_samples:
        return {"x": pad_sequence([*map(torch.from_numpy, signals)], batch_first=True)}
    rows = [torch.from_numpy(task.features.extract(signal)) for signal in signals]
    return {"x": pad_sequence(rows, True, _SHERPA_PADDING), "x_lens": torch.tensor(frames)}


def model_facts(task: AsrTask) -> dict[str, Any]:
    return {
        "architecture": task.model.config.model.rpartition(":")[2],
        "sample_rate": task.features.sample_rate,
        "feature_dim": task.features.width,
        "vocab_size": task.tokenizer.vocab_size,
    }


def whole_input(task: AsrTask, encode_samples: EncodeSamples | None) -> OnnxInput:
    return "samples" if encode_samples else "NeMo features" if task.features.is_nemo else "features"


def whole_graph(task: AsrTask, export: OnnxExport, encode_samples: EncodeSamples | None) -> Graph:
    """The encoder and a head's per-frame part. With `encode_samples` it takes unpadded samples."""
    model, as_samples = task.model, encode_samples is not None
    takes = whole_input(task, encode_samples)
    time_axis = 2 if takes == "NeMo features" else 1

    def make_inputs(frames: Sequence[int]) -> Inputs:
        inputs = gliding_tones(task, frames, as_samples=as_samples)
        return inputs | {"x": inputs["x"].transpose(1, time_axis).contiguous()}

    def run_model(x: Tensor, x_lens: Any = None) -> tuple[Tensor, ...]:
        if encode_samples:
            return (export.read(encode_samples(model, x)),)
        x = x if time_axis == 1 else x.transpose(1, time_axis)
        return export.read(model(x, x_lens)._asdict()), model.output_lengths(x_lens)

    def both_outputs(run: RunOnnx) -> Pairs:
        for frames in _CHECKED_FRAMES:
            inputs = make_inputs(frames)
            (found, *found_lengths), (wanted, *lengths) = run(inputs), run_model(*inputs.values())
            if found.shape != wanted.shape or not np.array_equal(found_lengths, lengths):
                raise ValueError("the lengths differ")
            for row in range(len(frames)):
                length = lengths[0][row] if lengths else None
                yield found[row, :length], wanted[row, :length]

    inputs = make_inputs(_TRACED_FRAMES)
    outputs = list(export.outputs[: len(inputs)])  # Lengths come out only if they go in.
    axes = {each: {0: "N"} for each in [*inputs, *outputs]}
    axes["x"][time_axis], axes[outputs[0]][1] = "T", "T_out"
    metadata = {"model_type": export.model_types[takes], **model_facts(task)}
    if takes == "NeMo features":
        factor = round(_LONG_INPUT / model.output_lengths(_LONG_INPUT))
        metadata |= {"normalize_type": "per_feature", "subsampling_factor": factor}
    return Graph(
        name=export.name,
        module=Part(model, run_model),
        inputs=inputs,
        outputs=outputs,
        free_axes=axes,
        metadata=metadata,
        both_outputs=both_outputs,
        gives_tokens=export.gives_tokens,
    )


def step_graph(head: nn.Module, step: OnnxStep) -> Graph:
    """A head's per-token file, which is the same for whole utterances and for streaming."""

    def both_outputs(run: RunOnnx) -> Pairs:
        for inputs in map(step.make_inputs, (1, 200)):
            yield run(inputs)[0], step.function(*inputs.values())

    inputs = step.make_inputs(3)
    return Graph(
        name=step.name,
        module=Part(head, lambda *tensors: (step.function(*tensors),)),
        inputs=inputs,
        outputs=[step.output],
        free_axes={each: {0: "N"} for each in [*inputs, step.output]},
        metadata=step.metadata,
        both_outputs=both_outputs,
        gives_tokens=step.gives_tokens,
    )
