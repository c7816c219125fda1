"""The folder of an export. Nothing is written until everything has passed its check."""

import logging
from collections.abc import Collection
from pathlib import Path

import torch

from nunatak.errors import UserError
from nunatak.files import writing_to
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.inference.export import onnx_model
from nunatak.inference.export.live_graphs import live_graphs
from nunatak.inference.export.whole_graphs import (
    exports_samples,
    predictor_and_joiner,
    whole_graphs,
)
from nunatak.models.encoders.base import Chunks, causal_encoder
from nunatak.runtime.checkpoints.file import deserialize, load_checkpoint, serialize_weights
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task

logger = logging.getLogger(__name__)
_FIX = "Give another folder with --output."
_MODEL_FILES = [
    *(
        f"{name}{kind}.onnx"
        for name in ("model", "encoder", "decoder", "joiner")
        for kind in ("", ".int8")
    ),
    "model.safetensors",
]


def _live_chunks(
    task: AsrTask, checkpoint: Path, limits: tuple[int | None, int | None]
) -> Chunks | None:
    """The chunks of a streaming export, or None if the flags ask for whole utterances."""
    encoder = causal_encoder(task.model)
    if limits in ((None, None), (-1, None), (-1, -1)):
        if encoder is not None:
            encoder.limit_context(*limits)
            logger.info("This model is causal, so with --chunk-size it exports for live audio.")
        return None
    if encoder is None:
        raise UserError(
            f"{checkpoint} is not causal, so it cannot stream. Leave out --chunk-size and "
            "--left-context-frames, or train a Zipformer with --causal true."
        )
    chunks = encoder.live_chunks(*limits)
    encoder.limit_context(chunks.size, chunks.left_frames)
    return chunks


def _checked_files(graph: onnx_model.Graph, checkpoint: Path, int8: bool) -> dict[str, bytes]:
    name, model = graph.name, onnx_model.to_onnx(graph, checkpoint)
    agreement = onnx_model.compare(graph, model, checkpoint)
    if not agreement.is_close:
        raise UserError(
            f"{checkpoint}: the outputs of {name}.onnx differ from torch's by "
            f"{agreement.largest_difference:.2g}, so nothing was written. The model's code may "
            "branch on its input. Use --format safetensors."
        )
    logger.info("%s.onnx agrees with torch within %.1e.", name, agreement.largest_difference)
    if not int8:
        return {f"{name}.onnx": model}
    smaller = onnx_model.to_int8(model)
    agreement = onnx_model.compare(graph, smaller, checkpoint)
    if graph.gives_tokens:
        share = 100 * agreement.same_best_token
        logger.info("%s.int8.onnx picks torch's token on %.1f %% of test frames.", name, share)
    else:
        logger.info("%s.int8.onnx is off by %.1f %%.", name, 100 * agreement.relative_error)
    return {f"{name}.onnx": model, f"{name}.int8.onnx": smaller}


def _onnx_files(
    task: AsrTask, checkpoint: Path, folder: Path, chunks: Chunks | None, int8: bool
) -> dict[str, bytes]:
    if task.transducer and exports_samples(task):
        raise UserError(
            f"{checkpoint} is a transducer on a Hugging Face encoder, and sherpa-onnx runs "
            "transducers on Kaldi's filterbanks only. Use --format safetensors."
        )
    onnx_model.require_packages()
    graphs = whole_graphs(task) if chunks is None else live_graphs(task, chunks)
    graphs = [*graphs, *predictor_and_joiner(task)]
    kinds = ("", ".int8") if int8 else ("",)
    paths = (folder / f"{graph.name}{kind}.onnx" for graph in graphs for kind in kinds)
    refuse_foreign(paths, _FIX, by="export")
    files: dict[str, bytes] = {}
    for graph in graphs:
        files |= _checked_files(graph, checkpoint, int8)
    return files


def _sherpa_calls(task: AsrTask, *, is_live: bool) -> list[str]:
    """How sherpa-onnx opens each of the model's outputs."""
    features, kind = task.features, "OnlineRecognizer" if is_live else "OfflineRecognizer"
    if exports_samples(task):
        return [f'{kind}.from_omnilingual_asr_ctc("model.onnx", "tokens.txt")']
    calls = {
        "ctc": f'from_zipformer{"2" if is_live else ""}_ctc(model="model.onnx"',
        "transducer": 'from_transducer(encoder="encoder.onnx", decoder="decoder.onnx", '
        'joiner="joiner.onnx"',
    }
    rest = f"sample_rate={features.sample_rate}, feature_dim={features.num_mel_bins})"
    heads = [head for head in task.model.heads if head in calls]
    return [f'{kind}.{calls[head]}, tokens="tokens.txt", {rest}' for head in heads]


def export_model(
    checkpoint: Path,
    folder: Path,
    formats: Collection[str],
    *,
    int8: bool = False,
    recipe: Path | None = None,
    averaged: bool | None = None,
    chunk_limits: tuple[int | None, int | None] = (None, None),
) -> list[Path]:
    """`chunk_limits` are --chunk-size and --left-context-frames, for ONNX files that stream."""
    names = ["tokens.txt", *(["model.safetensors"] if "safetensors" in formats else [])]
    refuse_foreign((folder / name for name in names), _FIX, by="export")
    task = load_task(load_checkpoint(checkpoint), checkpoint, AsrTask, recipe, averaged=averaged)
    files = {"tokens.txt": task.tokenizer.table().encode()}
    if "onnx" in formats:
        chunks = _live_chunks(task, checkpoint, chunk_limits)
        files |= _onnx_files(task, checkpoint, folder, chunks, int8)
    if "safetensors" in formats:
        weights = task.model.state_dict()
        data = files["model.safetensors"] = serialize_weights(task.description(), weights)
        loaded = deserialize(data, checkpoint)["model"]
        if not all(torch.equal(loaded[name], tensor) for name, tensor in weights.items()):
            raise UserError(f"{checkpoint}: its weights are not all numbers. Use another one.")
    stale = [name for name in _MODEL_FILES if (folder / name).resolve() != checkpoint.resolve()]
    with replacing(folder, stale=stale, by="export", fix=_FIX) as draft:
        for name, data in files.items():
            with writing_to(draft / name):
                (draft / name).write_bytes(data)
    if "onnx" in formats:
        for call in _sherpa_calls(task, is_live=chunks is not None):
            logger.info("In sherpa-onnx: %s", call)
    return [folder / name for name in files]
