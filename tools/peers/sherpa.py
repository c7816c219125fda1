"""Decoding an ONNX export with sherpa-onnx."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx

METHODS = {"model": "ctc-decoding", "encoder": "greedy_search"}  # ours, for each ONNX file


def open_sherpa(folder: Path, name: str, *, is_live: bool, int8: bool, **options: Any) -> Any:
    """sherpa-onnx's recogniser for the file `name` of an export, which is model or encoder."""
    kind = sherpa_onnx.OnlineRecognizer if is_live else sherpa_onnx.OfflineRecognizer
    parts = ["model"] if name == "model" else ["encoder", "decoder", "joiner"]
    files = {part: str(folder / f"{part}{'.int8' if int8 else ''}.onnx") for part in parts}
    ctc = "from_zipformer2_ctc" if is_live else "from_zipformer_ctc"
    opener = getattr(kind, ctc if name == "model" else "from_transducer")
    return opener(tokens=str(folder / "tokens.txt"), **files, **options)


def open_whisper(folder: Path, *, int8: bool, **options: Any) -> Any:
    files = (f"{name}{'.int8' if int8 else ''}.onnx" for name in ("encoder", "decoder"))
    paths = (str(folder / name) for name in (*files, "tokens.txt"))
    return sherpa_onnx.OfflineRecognizer.from_whisper(*paths, **options)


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
