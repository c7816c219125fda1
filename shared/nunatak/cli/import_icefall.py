"""Convert icefall's Zipformer, conformer_ctc or RNN-LM, without running any code from it.

SOURCE is an epoch-N.pt or a pretrained.pt, or a repository that holds one with its tokens: a
folder, or an OWNER/NAME on Hugging Face.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from nunatak.config import Parser, from_values
from nunatak.errors import UserError
from nunatak.files import atomic_write
from nunatak.files.ownership import refuse_foreign
from nunatak.logs import log_to_terminal
from nunatak.models.pretrained.icefall.config import ImportConfig
from nunatak.runtime.startup import heavy_imports

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    parser = Parser([ImportConfig], __doc__, "nunatak import-icefall")
    parser.usage = "%(prog)s SOURCE [--lang-dir DIR] --output FILE"
    parser.add_argument("source", type=Path, metavar="SOURCE")
    flags = parser.read(argv)
    config = from_values(ImportConfig, flags)
    if config.output is None:
        raise UserError("give --output FILE, the checkpoint to write.")
    refuse_foreign([config.output], "Name a new file with --output.", by="import-icefall")
    # These import torch, for which --help must not wait.
    with heavy_imports():
        from nunatak.models.pretrained.icefall.checkpoint import convert_checkpoint
        from nunatak.models.pretrained.icefall.repository import find_files
        from nunatak.runtime.checkpoints.file import serialize
        from nunatak.tasks.asr.task import AsrTask
        from nunatak.tasks.base import Task
        from nunatak.tasks.loading import load_task

    path, lang_dir = find_files(flags["source"].expanduser(), config.lang_dir)
    task = load_task(convert_checkpoint(path, lang_dir, config), path, Task)
    with atomic_write(config.output, by="import-icefall") as file:
        file.write(serialize({**task.description(), "model": task.model.state_dict()}))
    size = sum(parameter.numel() for parameter in task.parameters()) / 1e6
    heads = ", ".join(task.model.heads) if isinstance(task, AsrTask) else None
    kind = f"Its heads are: {heads}" if heads else "It is an LM"
    logger.info(f"{config.output}: {size:.2f}M parameters from {path}. {kind}.")
    return 0
