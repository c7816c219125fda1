"""The folder of an export. Nothing is written until everything has passed its check."""

import logging
from collections.abc import Collection
from pathlib import Path

import torch

from nunatak.checkpoints.file import deserialize, load_checkpoint, serialize_weights
from nunatak.errors import UserError
from nunatak.export import onnx_model
from nunatak.files import atomic_write
from nunatak.tasks.asr import AsrTask
from nunatak.tasks.loading import load_task

logger = logging.getLogger(__name__)


def _onnx_files(task: AsrTask, checkpoint: Path, int8: bool) -> dict[str, bytes]:
    if "ctc" not in task.model.heads:
        raise UserError(
            f"{checkpoint} has no CTC output, and a transducer cannot be written as ONNX. Use "
            "--format safetensors, or fine-tune it with --init-from, which adds a CTC output."
        )
    onnx_model.require_packages()
    files = {"model.onnx": onnx_model.to_onnx(task, checkpoint)}
    agreement = onnx_model.compare(task, files["model.onnx"], checkpoint)
    if not agreement.is_close:
        raise UserError(
            f"{checkpoint}: as ONNX this model's log-probabilities differ from torch's by "
            f"{agreement.largest_difference:.2g}, so nothing was written. Its code may branch on "
            "its input. Use --format safetensors."
        )
    logger.info("model.onnx agrees with torch within %.1e.", agreement.largest_difference)
    if int8:
        files["model.int8.onnx"] = onnx_model.to_int8(files["model.onnx"])
        share = onnx_model.compare(task, files["model.int8.onnx"], checkpoint).same_best_token
        logger.info("model.int8.onnx picks torch's token on %.1f %% of test frames.", 100 * share)
    return files


def export_model(
    checkpoint: Path,
    folder: Path,
    formats: Collection[str],
    *,
    int8: bool = False,
    recipe: Path | None = None,
    averaged: bool | None = None,
) -> list[Path]:
    task = load_task(load_checkpoint(checkpoint), checkpoint, AsrTask, recipe, averaged=averaged)
    table = "".join(f"{symbol} {i}\n" for i, symbol in enumerate(task.tokenizer.symbols))
    files = {"tokens.txt": table.encode()}
    if "onnx" in formats:
        files |= _onnx_files(task, checkpoint, int8)
    if "safetensors" in formats:
        weights = task.model.state_dict()
        data = files["model.safetensors"] = serialize_weights(task.description(), weights)
        loaded = deserialize(data, checkpoint)["model"]
        if not all(torch.equal(loaded[name], tensor) for name, tensor in weights.items()):
            raise UserError(f"{checkpoint}: its weights are not all numbers. Use another one.")
    for name, data in files.items():
        with atomic_write(folder / name) as file:
            file.write(data)
    for name in ("model.onnx", "model.int8.onnx", "model.safetensors"):
        if name not in files and (folder / name).exists():
            logger.warning("%s is from an earlier export, and may be another model.", folder / name)
    if "onnx" in formats:
        features = task.features
        call = "from_omnilingual_asr_ctc" if features.takes_samples else "from_zipformer_ctc"
        settings = f", sample_rate={features.sample_rate}, feature_dim={features.num_mel_bins}"
        settings = "" if features.takes_samples else settings
        logger.info(
            f'In sherpa-onnx: OfflineRecognizer.{call}("model.onnx", "tokens.txt"{settings})'
        )
    return [folder / name for name in files]
