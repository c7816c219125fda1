"""Converts a checkpoint of icefall's conformer_ctc, without running any code from it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.config import Parser, from_values, option
from nunatak.errors import UserError
from nunatak.logs import log_to_terminal

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportConfig:
    """The import."""

    lang_dir: Path | None = option(None, "The lang_char or lang_bpe_N that it was trained with.")
    output: Path | None = option(None, "The checkpoint to write.")
    sample_rate: int = option(16000, "The rate of the audio behind its features.", at_least=1000)
    feature_scale: float | None = option(
        None, "Its use_feat_batchnorm, if that was a number that the file lacks.", at_least=1e-9
    )


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    parser = Parser([ImportConfig], __doc__, "nunatak import-icefall")
    parser.usage = "%(prog)s CHECKPOINT --lang-dir DIR --output FILE"
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    flags = parser.read(argv)
    config, path = from_values(ImportConfig, flags), flags["checkpoint"].expanduser()
    if config.lang_dir is None or config.output is None:
        raise UserError("give both --lang-dir, such as data/lang_char, and --output FILE.")
    if config.output.is_dir() or config.output.resolve() == path.resolve():
        raise UserError(f"--output {config.output} is a folder, or the input. Name a new file.")
    # These bring torch, for which --help must not wait.
    from nunatak.checkpoints.file import save_checkpoint
    from nunatak.pretrained.icefall import import_checkpoint

    task = import_checkpoint(
        path, config.lang_dir, sample_rate=config.sample_rate, feature_scale=config.feature_scale
    )
    save_checkpoint(config.output, {**task.description(), "model": task.model.state_dict()})
    logger.info(
        "%s: %.2fM parameters, %s attention decoder.",
        config.output,
        sum(parameter.numel() for parameter in task.parameters()) / 1e6,
        "no" if task.model.decoder is None else "with its",
    )
    return 0
