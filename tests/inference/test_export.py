"""Stage 5, and the real sherpa-onnx on its files."""

import pytest
import sherpa_onnx
from peers.sherpa import METHODS, open_sherpa, sherpa_texts

from helpers import ROOT, run
from nunatak import Recognizer
from nunatak.audio.io import read_audio
from nunatak.inference.export.folder import export_model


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


@pytest.mark.slow
@pytest.mark.parametrize("limits", [(None, None), (16, 64)], ids=["offline", "online"])
def test_sherpa_onnx_runs_both_heads_of_an_imported_model(
    causal_checkpoint, real_data, tmp_path, limits
):
    export_model(causal_checkpoint, tmp_path, ["onnx"], int8=True, chunk_limits=limits)
    clips = [read_audio(path, 16000) for path in sorted(real_data.glob("zipformer/wavs/*.flac"))]
    chunks = {"chunk_size": limits[0], "left_context_frames": limits[1]}
    for name, method in METHODS.items():
        ours = Recognizer(causal_checkpoint, method=method, **chunks).transcribe_all(clips, 16000)
        wanted = [transcript.text for transcript in ours]
        exact, int8 = (
            sherpa_texts(
                open_sherpa(tmp_path, name, is_live=bool(limits[0]), int8=each), clips, 16000
            )
            for each in (False, True)
        )
        assert all(wanted) and exact == wanted
        assert sum(a != b for a, b in zip(int8, wanted, strict=True)) <= 2
