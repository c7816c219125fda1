"""The folder of an export. Nothing is written until everything has passed its check."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nunatak.errors import UserError
from nunatak.files import writing_to
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.inference.export import onnx_model
from nunatak.inference.export.live_graphs import live_graph
from nunatak.inference.export.whisper_graphs import whisper_graphs
from nunatak.inference.export.whole_graphs import step_graph, whole_graph, whole_input
from nunatak.models.encoders.base import Chunks, causal_encoder
from nunatak.models.heads.base import OnnxInput
from nunatak.models.pretrained.family import EncodeSamples
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.models.pretrained.registry import family_of
from nunatak.runtime.checkpoints.file import load_checkpoint, serialize_weights
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task

logger = logging.getLogger(__name__)
_FIX = "Give another folder with --output."
# Of the files that match, only an earlier export's are removed.
_ONNX_FILES, _WEIGHTS = ["*.onnx", "*.onnx.data"], "model.safetensors"
_HUGGINGFACE_FILES = [_WEIGHTS, "*.json", "merges.txt"]
# By the main head's name: models whose files are not an encoder and its heads' steps.
_OWN_GRAPHS = {"whisper": whisper_graphs}


def _live_chunks(
    task: AsrTask, checkpoint: Path, limits: tuple[int | None, int | None]
) -> Chunks | None:
    """The chunks of a streaming export, or None if the flags ask for whole utterances."""
    encoder = causal_encoder(task.model)
    if limits in ((None, None), (-1, None), (-1, -1)):
        if encoder is not None:
            encoder.limit_context(*limits)
            logger.info("This model is causal, so --chunk-size would export it for streaming.")
        return None
    if encoder is None:
        raise UserError(
            f"{checkpoint} is not causal, so it cannot stream. Leave out --chunk-size and "
            "--left-context-frames, or train a Zipformer with --causal true."
        )
    chunks = encoder.live_chunks(*limits)
    encoder.limit_context(chunks.size, chunks.left_frames)
    return chunks


def _write_and_check(graph: onnx_model.Graph, folder: Path, checkpoint: Path, int8: bool) -> None:
    name = graph.name
    model, smaller = folder / f"{name}.onnx", folder / f"{name}.int8.onnx"
    onnx_model.to_onnx(graph, model, checkpoint)
    agreement = onnx_model.compare(graph, model, checkpoint)
    if not agreement.is_close:
        raise UserError(
            f"{checkpoint}: the outputs of {name}.onnx differ from torch's by "
            f"{agreement.largest_difference:.2g}, so nothing was written. The model's code may "
            "branch on its input. Use --format safetensors."
        )
    logger.info("%s.onnx agrees with torch within %.1e.", name, agreement.largest_difference)
    if not int8:
        return
    onnx_model.to_int8(model, smaller)
    agreement = onnx_model.compare(graph, smaller, checkpoint)
    if graph.gives_tokens:
        share = 100 * agreement.same_best_token
        logger.info("%s.int8.onnx picks torch's token on %.1f %% of test frames.", name, share)
    else:
        logger.info("%s.int8.onnx is off by %.1f %%.", name, 100 * agreement.relative_error)


def _graphs(
    task: AsrTask, checkpoint: Path, chunks: Chunks | None, encode_samples: EncodeSamples | None
) -> onnx_model.OnnxFiles:
    """The graphs of all heads that have any."""
    if own := _OWN_GRAPHS.get(task.model.main_head.name):
        return own(task)
    takes: OnnxInput = "chunks" if chunks else whole_input(task, encode_samples)
    exports = {head: export for head in task.model.heads.values() if (export := head.export())}
    unfit = [head for head, export in exports.items() if takes not in export.model_types]
    if unfit or not exports:
        head, where = (unfit[0], f" from {takes}") if unfit else (task.model.main_head, "")
        raise UserError(
            f"{checkpoint}: its {head.name} head has no ONNX export{where}. Use --format "
            "safetensors."
        )
    rest = f", sample_rate={task.features.sample_rate}, feature_dim={task.features.width}"
    rest = f'tokens="tokens.txt"{"" if encode_samples else rest}'
    graphs, calls = [], []
    for head, export in exports.items():
        graphs += [
            live_graph(task, export, chunks)
            if chunks
            else whole_graph(task, export, encode_samples),
            *(step_graph(head, step) for step in export.steps),
        ]
        if call := export.sherpa_calls.get(takes):
            calls.append(f"{'Online' if chunks else 'Offline'}Recognizer.{call}, {rest})")
    return onnx_model.OnnxFiles(graphs, task.tokenizer.table(), calls)


def _write_safetensors(task: AsrTask, path: Path) -> None:
    data = serialize_weights(task.description(), task.model.state_dict())
    with writing_to(path):
        path.write_bytes(data)


def _stale_files(folder: Path, checkpoint: Path, formats: Collection[str]) -> list[str]:
    """What an earlier export may have left in `folder`, unless it is the model being exported."""
    if checkpoint.resolve() not in (folder.resolve(), (folder / _WEIGHTS).resolve()):
        return [*_ONNX_FILES, *_HUGGINGFACE_FILES]
    if ("safetensors" if (folder / "config.json").is_file() else "huggingface") in formats:
        raise UserError(f"{folder / _WEIGHTS} is being exported, and would be replaced. {_FIX}")
    return _ONNX_FILES


@contextmanager
def _draft(folder: Path, stale: list[str]) -> Iterator[Path]:
    """`replacing`, but a failure leaves no new folder either."""
    is_new = not folder.exists()
    try:
        with replacing(folder, stale=stale, by="export", fix=_FIX) as draft:
            yield draft
    finally:
        if is_new:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()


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
    names = ["tokens.txt", *([_WEIGHTS] if set(formats) - {"onnx"} else [])]
    refuse_foreign((folder / name for name in names), _FIX, by="export")
    stale = _stale_files(folder, checkpoint, formats)
    state = load_checkpoint(local_checkpoint(checkpoint))
    task = load_task(state, checkpoint, AsrTask, recipe, averaged=averaged)
    family = family_of(state)
    del state  # It holds the weights again, and perhaps the optimiser's state.
    if any(tensor.isnan().any() for tensor in task.model.state_dict().values()):
        raise UserError(f"{checkpoint}: its weights contain NaN. Use another one.")
    graphs, tokens, calls = onnx_model.OnnxFiles([], task.tokenizer.table(), [])
    if "onnx" in formats:
        chunks = _live_chunks(task, checkpoint, chunk_limits)
        graphs, tokens, calls = _graphs(task, checkpoint, chunks, family.encode_samples)
        onnx_model.require_packages()
        kinds = ("", ".int8") if int8 else ("",)
        paths = (folder / f"{graph.name}{kind}.onnx" for graph in graphs for kind in kinds)
        refuse_foreign(paths, _FIX, by="export")
    with _draft(folder, stale) as draft:
        if "huggingface" in formats:
            try:
                family.to_huggingface(task, draft)
            except UserError as error:
                raise UserError(f"{checkpoint}: {error}") from None
        (draft / "tokens.txt").write_bytes(tokens.encode())
        for graph in graphs:
            _write_and_check(graph, draft, checkpoint, int8)
        if "safetensors" in formats:
            _write_safetensors(task, draft / _WEIGHTS)
        written = sorted(path.name for path in draft.iterdir() if path.name != "tokens.txt")
    for call in calls:
        logger.info("In sherpa-onnx: %s", call)
    return [folder / name for name in ("tokens.txt", *written)]
