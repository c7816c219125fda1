"""Writes a model as ONNX for sherpa-onnx and onnxruntime, or as its weights alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.checkpoints.select import WeightsConfig, choose_checkpoint
from nunatak.config import Parser, Settings, option
from nunatak.errors import UserError
from nunatak.export.folder import export_model
from nunatak.logs import log_to_terminal
from nunatak.pretrained.huggingface import local_checkpoint


@dataclass(frozen=True)
class ExportConfig:
    """Export."""

    exp_dir: Path = option(Path("exp"), "The run, if no --checkpoint is given")
    output: Path | None = option(None, "The folder to write (default: export/ in --exp-dir)")
    format: tuple[Literal["onnx", "safetensors"], ...] = option(("onnx",), "One, or both")
    int8: bool = option(False, "Also write model.int8.onnx, with 8-bit weights")


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    groups = WeightsConfig, ExportConfig
    settings = Settings(groups)
    settings.override(Parser(groups, __doc__, "nunatak export").read(argv))
    config = settings[ExportConfig]
    folder = config.output or config.exp_dir / "export"
    if not config.format or (config.int8 and "onnx" not in config.format):
        raise UserError("--format names nothing that these flags can write. Add onnx to it.")
    if folder.is_file() or folder.suffix in (".onnx", ".safetensors"):
        raise UserError(f"--output {folder} must be a folder: an export has several files.")
    checkpoint = local_checkpoint(choose_checkpoint(config.exp_dir, settings[WeightsConfig]))
    for path in export_model(checkpoint, folder, config.format, int8=config.int8):
        print(path)
    return 0
