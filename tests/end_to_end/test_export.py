"""Stage 5, and the real sherpa-onnx on its files."""

import sherpa_onnx

from helpers import ROOT, run
from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.export.folder import export_model


def test_sherpa_onnx_and_safetensors_say_what_the_checkpoint_says(trained_copy):
    stage_5 = [ROOT / "run.sh", "--work-dir", trained_copy, "--stage", 5, "--int8", "true"]
    assert "agrees with torch" in run(*stage_5)
    assert "Exported already" in run(*stage_5)
    folder, checkpoint = trained_copy / "exp/export", trained_copy / "exp/best-valid-loss.pt"
    paths = sorted(trained_copy.glob("LibriSpeech/test-clean/**/*.flac"))

    def ours(model):
        with Recognizer(model) as recognizer:
            return [transcript.text for transcript in recognizer.transcribe_all(paths)]

    def theirs(name):
        recognizer = sherpa_onnx.OfflineRecognizer.from_zipformer_ctc(
            str(folder / name), str(folder / "tokens.txt")
        )
        streams = [recognizer.create_stream() for _ in paths]
        for stream, path in zip(streams, paths, strict=True):
            stream.accept_waveform(16000, read_audio(path, 16000))
        recognizer.decode_streams(streams)
        return [stream.result.text for stream in streams]

    wanted = ours(checkpoint)
    assert all(wanted) and theirs("model.onnx") == wanted
    assert sum(a != b for a, b in zip(theirs("model.int8.onnx"), wanted, strict=True)) <= 2
    assert ours(export_model(checkpoint, folder, ["safetensors"])[-1]) == wanted
