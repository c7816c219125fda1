"""Write a model as ONNX for sherpa-onnx, as a folder for transformers, or as its weights alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import Parser, Settings, option
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.logs import log_to_terminal
from nunatak.recipe.find import find_recipe
from nunatak.runtime.checkpoints.config import AverageConfig, TrustConfig, WeightsConfig
from nunatak.runtime.startup import heavy_imports
from nunatak.runtime.user_code import trusting


@dataclass(frozen=True)
class ExportConfig:
    """The export."""

    work_dir: Path = option(Path(), "Folder that holds exp/.")
    exp_dir: Path | None = option(None, "Experiment folder (default: exp/ in --work-dir).")
    output: Path | None = option(None, "Output folder (default: export/ in --exp-dir).")
    format: tuple[Literal["onnx", "huggingface", "safetensors"], ...] = option(
        ("onnx",), "Formats to write."
    )
    int8: bool = option(False, "Also write int8-quantised ONNX files.")
    chunk_size: int | None = option(
        None,
        "Export a causal model for streaming, with this chunk size in 20 ms frames.",
        at_least=-1,
    )
    left_context_frames: int | None = option(
        None,
        "Left context for streaming, in 20 ms frames (default: as in decoding).",
        at_least=-1,
    )
    recipe: str | None = option(
        None, "Recipe that defines the model's classes (default: that of --work-dir)."
    )


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    groups = ExportConfig, WeightsConfig, AverageConfig, TrustConfig
    flags = Parser(groups, __doc__, "nunatak export").read(argv)
    settings = Settings(groups, flags)
    config = settings[ExportConfig]
    exp_dir = config.exp_dir or config.work_dir / "exp"
    folder = config.output or exp_dir / "export"
    limits = config.chunk_size, config.left_context_frames
    needs_onnx = config.int8 or limits != (None, None)
    if not config.format or (needs_onnx and "onnx" not in config.format):
        raise UserError("--int8 and streaming apply to ONNX only, and --format lacks it. Add onnx.")
    if {"huggingface", "safetensors"} <= {*config.format}:
        raise UserError(
            "--format huggingface and safetensors both write model.safetensors. Export them one "
            "at a time, each with its own --output."
        )
    if folder.is_file() or folder.suffix in (".onnx", ".safetensors"):
        raise UserError(f"--output {folder} must be a folder: an export has several files.")
    # These import torch, for which --help must not wait.
    with heavy_imports():
        from nunatak.inference.export.folder import export_model
        from nunatak.runtime.checkpoints.select import choose_checkpoint

    remembered = WorkDir(config.work_dir).remembered().get("recipe")
    recipe = (
        find_recipe(config.recipe)
        if config.recipe
        else Path(remembered)
        if remembered and Path(remembered).is_absolute()
        else None
    )
    checkpoint = choose_checkpoint(exp_dir, settings[WeightsConfig])
    averaged = settings[AverageConfig].use_averaged_model
    with trusting(settings[TrustConfig].trust_model):
        for path in export_model(
            checkpoint,
            folder,
            config.format,
            int8=config.int8,
            recipe=recipe,
            averaged=averaged,
            chunk_limits=limits,
        ):
            print(path)
    return 0
