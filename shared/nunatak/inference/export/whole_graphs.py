"""The ONNX graphs for whole utterances, with the inputs and outputs that sherpa-onnx expects."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from nunatak.audio.fbank import FRAMES_PER_SECOND, compute_fbank
from nunatak.audio.whisper_features import WhisperFeatures, whisper_log_mel
from nunatak.inference.export.onnx_model import Graph, Inputs, Pairs, RunOnnx
from nunatak.tasks.asr.task import AsrTask

_TRACED_FRAMES = (83, 61)
_CHECKED_FRAMES = ((9,), (257, 130, 12), (1003,))


class Part(nn.Module):
    """A function of a model's weights, as a module that torch can trace."""

    def __init__(self, weights: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.weights, self._function = weights, function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._function(*inputs)


def exports_samples(task: AsrTask) -> bool:
    """True if the ONNX model takes samples, because sherpa-onnx cannot compute its features."""
    return task.features.takes_samples or isinstance(task.features, WhisperFeatures)


def gliding_tones(task: AsrTask, frames: Sequence[int]) -> Inputs:
    """A model's padded inputs for tones in noise, so many frames long."""
    rate, rng, signals = task.features.sample_rate, np.random.default_rng(0), []
    for count in frames:
        seconds = np.arange(count * rate // FRAMES_PER_SECOND) / rate
        phase = 2 * np.pi * 140 * seconds + 30 * np.sin(9 * seconds)
        voice = sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(7 * seconds) ** 2
        signals.append((0.1 * voice + rng.normal(0, 0.003, len(seconds))).astype(np.float32))
    if exports_samples(task):
        return {"x": pad_sequence([*map(torch.from_numpy, signals)], batch_first=True)}
    rows = [torch.from_numpy(compute_fbank(signal, task.features)) for signal in signals]
    # sherpa-onnx pads with this value.
    return {"x": pad_sequence(rows, True, -23.0), "x_lens": torch.tensor(frames)}


def model_facts(task: AsrTask) -> dict[str, Any]:
    return {
        "architecture": task.model.config.model.rpartition(":")[2],
        "sample_rate": task.features.sample_rate,
        "feature_dim": task.features.num_mel_bins,
        "vocab_size": task.tokenizer.vocab_size,
    }


def _on_utterances(task: AsrTask, module: nn.Module, run: RunOnnx) -> Pairs:
    for frames in _CHECKED_FRAMES:
        inputs = gliding_tones(task, frames)
        (found, *found_lengths), (wanted, *lengths) = run(inputs), module(*inputs.values())
        if found.shape != wanted.shape or not np.array_equal(found_lengths, lengths):
            raise ValueError("the lengths differ")
        for row in range(len(frames)):
            length = lengths[0][row] if lengths else None
            yield found[row, :length], wanted[row, :length]


def whole_graphs(task: AsrTask) -> list[Graph]:
    """`model` for a CTC output, and `encoder` for a transducer."""
    model: Any = task.model

    def ctc_of_samples(x: Tensor) -> tuple[Tensor]:  # Such a model takes no padding.
        return (model.output(model.encoder.unpadded(x)).log_softmax(dim=-1),)

    def ctc_of_whisper(x: Tensor) -> tuple[Tensor]:  # This takes samples with no padding too.
        shift = task.features.sample_rate // FRAMES_PER_SECOND
        frames = (x.size(1) + shift // 2) // shift
        features = whisper_log_mel(x, task.features.num_mel_bins)[:, :frames]
        return (model(features, torch.ones_like(features[:, :, 0]).sum(dim=1).long()).log_probs,)

    def ctc(x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        return model(x, x_lens).log_probs, model.output_lengths(x_lens)

    def encoder(x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        frames = model.transducer.project_frames(model(x, x_lens).hidden)
        return frames, model.output_lengths(x_lens)

    def graph(name: str, function: Any, outputs: list[str], model_type: str) -> Graph:
        inputs, module = gliding_tones(task, _TRACED_FRAMES), Part(model, function)
        axes = {each: {0: "N"} for each in [*inputs, *outputs]}
        axes["x"][1], axes[outputs[0]][1] = "T", "T_out"
        return Graph(
            name=name,
            module=module,
            inputs=inputs,
            outputs=outputs,
            free_axes=axes,
            metadata={"model_type": model_type, **model_facts(task)},
            both_outputs=functools.partial(_on_utterances, task, module),
            gives_tokens=name == "model",
        )

    if exports_samples(task):
        function = ctc_of_samples if task.features.takes_samples else ctc_of_whisper
        return [graph("model", function, ["log_probs"], "omnilingual-asr")]
    graphs = []
    if "ctc" in model.heads:
        graphs.append(graph("model", ctc, ["log_probs", "log_probs_len"], "zipformer2_ctc"))
    if task.transducer:
        graphs.append(graph("encoder", encoder, ["encoder_out", "encoder_out_lens"], "zipformer2"))
    return graphs


def predictor_and_joiner(task: AsrTask) -> list[Graph]:
    """A transducer's other two files, which serve whole utterances and live audio alike."""
    head, generator = task.transducer, torch.Generator().manual_seed(0)
    if head is None:
        return []
    vocab_size = task.tokenizer.vocab_size

    def contexts(rows: int) -> Inputs:
        tokens = torch.randint(vocab_size, (rows - 1, head.context_size), generator=generator)
        return {"y": torch.cat([head.first_context(1, tokens.device), tokens])}

    @torch.no_grad()
    def pairs(rows: int) -> Inputs:
        frames = torch.randn(rows, head.output.in_features, generator=generator)
        return {"encoder_out": frames, "decoder_out": head.predict(contexts(rows)["y"])}

    def graph(name: str, function: Any, make_inputs: Callable[[int], Inputs], output: str) -> Graph:
        def both_outputs(run: RunOnnx) -> Pairs:
            for inputs in map(make_inputs, (1, 200)):
                yield run(inputs)[0], function(*inputs.values())

        inputs = make_inputs(3)
        return Graph(
            name=name,
            module=Part(head, lambda *tensors: (function(*tensors),)),
            inputs=inputs,
            outputs=[output],
            free_axes={each: {0: "N"} for each in [*inputs, output]},
            metadata={"vocab_size": vocab_size, "context_size": head.context_size},
            both_outputs=both_outputs,
            gives_tokens=name == "joiner",
        )

    return [
        graph("decoder", head.predict, contexts, "decoder_out"),
        graph("joiner", head.join, pairs, "logit"),
    ]
