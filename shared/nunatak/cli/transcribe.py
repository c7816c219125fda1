"""`nunatak transcribe`: audio files to text, one `path<TAB>text` a line."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nunatak.checkpoint import load_checkpoint
from nunatak.config import Parser, Settings, option
from nunatak.data.audio import AudioError, read_audio
from nunatak.data.batch import Example, collate
from nunatak.data.features import compute_fbank
from nunatak.data.plan import Shape
from nunatak.decoding.acoustic import AcousticModel
from nunatak.decoding.greedy import GreedySearch
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError
from nunatak.tasks.precision import PrecisionConfig


@dataclass(frozen=True)
class TranscribeConfig:
    """Transcribing."""

    checkpoint: Path | None = option(None, "The model")


def main(argv: Sequence[str]) -> int:
    groups = (TranscribeConfig, PrecisionConfig)
    parser = Parser(groups, __doc__, "nunatak transcribe")
    parser.add_argument("audio", nargs="+", metavar="AUDIO")
    flags, settings = parser.read(argv), Settings(groups)
    settings.override(flags)
    path = settings[TranscribeConfig].checkpoint
    if path is None:
        raise UserError("give the model with --checkpoint FILE, such as exp/best-valid-loss.pt.")
    model = AcousticModel(
        load_checkpoint(path), path, pick_device(Placement()), settings[PrecisionConfig]
    )
    config, status = model.task.features, 0
    for name in flags["audio"]:
        try:
            features = compute_fbank(read_audio(Path(name), config.sample_rate), config)
        except AudioError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 1
            continue
        batch = collate(
            [Example(name, "", 0, features)], Shape(1, len(features)), config.num_mel_bins
        )
        encoded, lengths = model.encode(batch)
        print(
            f"{name}\t{GreedySearch(model.task.tokenizer)(encoded.log_probs, lengths)[0][0].text}"
        )
    return status
