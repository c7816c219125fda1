#!/usr/bin/env python3
"""Export a checkpoint, and count the clips on which sherpa-onnx writes nunatak's text.

Each of the model's heads is tried with greedy search, in float32 and in int8. A causal model is
also tried live. sherpa-onnx decodes only whole chunks, so its stream gets silence after the clip,
as its own examples do. nunatak gets the clip alone.

    tools/compare_sherpa.py --checkpoint exp/best-valid-error.pt --audio test-clips/
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx

from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.audio.windows import audio_files
from nunatak.config import option, parse_flags
from nunatak.errors import UserError, report_errors
from nunatak.inference.export.folder import export_model
from nunatak.runtime.checkpoints.file import load_checkpoint

METHODS = {"model": "ctc-decoding", "encoder": "greedy_search"}


@dataclass(frozen=True)
class CompareConfig:
    """The comparison."""

    checkpoint: Path | None = option(None, "The model.")
    audio: Path | None = option(None, "A folder of clips, each at most 30 s long.")
    chunk_size: int = option(16, "A causal model's live chunk, in frames of 20 ms.", at_least=1)
    left_context_frames: int = option(128, "Its left context.", at_least=0)


def open_sherpa(folder: Path, name: str, *, is_live: bool, int8: bool, **options: Any) -> Any:
    """sherpa-onnx's recogniser for the file `name` of an export, which is model or encoder."""
    kind = sherpa_onnx.OnlineRecognizer if is_live else sherpa_onnx.OfflineRecognizer
    parts = ["model"] if name == "model" else ["encoder", "decoder", "joiner"]
    files = {part: str(folder / f"{part}{'.int8' if int8 else ''}.onnx") for part in parts}
    ctc = "from_zipformer2_ctc" if is_live else "from_zipformer_ctc"
    opener = getattr(kind, ctc if name == "model" else "from_transducer")
    return opener(tokens=str(folder / "tokens.txt"), **files, **options)


def sherpa_texts(
    recognizer: Any, clips: Sequence[np.ndarray], rate: int, tail_seconds: float = 0.66
) -> list[str]:
    """Decode the clips as one batch. Only an online recogniser gets the silent tail."""
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(rate, clip)
    if isinstance(recognizer, sherpa_onnx.OfflineRecognizer):
        recognizer.decode_streams(streams)
        return [stream.result.text.strip() for stream in streams]
    for stream in streams:
        stream.accept_waveform(rate, np.zeros(round(tail_seconds * rate), np.float32))
        stream.input_finished()
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
    return [recognizer.get_result(stream).strip() for stream in streams]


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
