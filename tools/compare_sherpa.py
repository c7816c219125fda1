#!/usr/bin/env python3
"""Export a checkpoint, and count the clips on which sherpa-onnx and nunatak agree.

Each of the model's heads is tried with greedy search, in float32 and in int8. A causal model is
also streamed. sherpa-onnx decodes only whole chunks, so its stream gets silence after the clip,
as its own examples do. nunatak gets the clip alone.

    tools/compare_sherpa.py --checkpoint exp/best-valid-error.pt --audio test-clips/
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from peers.sherpa import METHODS, open_sherpa, sherpa_texts

from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.audio.windows import audio_files
from nunatak.config import option, parse_flags
from nunatak.errors import UserError, report_errors
from nunatak.inference.export.folder import export_model
from nunatak.runtime.checkpoints.file import load_checkpoint


@dataclass(frozen=True)
class CompareConfig:
    """The comparison."""

    checkpoint: Path | None = option(None, "Checkpoint to export.")
    audio: Path | None = option(None, "A folder of clips, each at most 30 s long.")
    chunk_size: int = option(16, "Streaming chunk size, in frames of 20 ms.", at_least=1)
    left_context_frames: int = option(
        128, "Streaming left context, in frames of 20 ms.", at_least=0
    )


def compare(config: CompareConfig) -> None:
    if config.checkpoint is None or config.audio is None:
        raise UserError("give --checkpoint FILE and --audio FOLDER.")
    state = load_checkpoint(config.checkpoint)
    rate, bins = state["features"]["sample_rate"], state["features"]["num_mel_bins"]
    clips = [read_audio(Path(path), rate) for path in audio_files(str(config.audio))]
    modes: list[tuple[int | None, int | None]] = [(None, None)]
    if state["encoder"]["config"].get("causal"):
        modes.append((config.chunk_size, config.left_context_frames))
    for size, left in modes:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            export_model(config.checkpoint, folder, ["onnx"], int8=True, chunk_limits=(size, left))
            for name in [name for name in METHODS if (folder / f"{name}.onnx").exists()]:
                ours = Recognizer(
                    config.checkpoint,
                    method=METHODS[name],
                    chunk_size=size,
                    left_context_frames=left,
                )
                wanted = [each.text for each in ours.transcribe_all(clips, rate, words=False)]
                for int8 in (False, True):
                    theirs = open_sherpa(
                        folder,
                        name,
                        is_live=bool(size),
                        int8=int8,
                        sample_rate=rate,
                        feature_dim=bins,
                    )
                    found = sherpa_texts(theirs, clips, rate)
                    same = sum(a == b for a, b in zip(found, wanted, strict=True))
                    mode = f"{'online' if size else 'offline'}, {'int8' if int8 else 'float32'}"
                    print(f"{METHODS[name]}, {mode}: the same text on {same} of {len(clips)} clips")


if __name__ == "__main__":
    with report_errors():
        compare(parse_flags([CompareConfig], __doc__)[CompareConfig])
