"""Two Zipformers that icefall's own modules wrote, with the outputs that they gave there."""

import http.server
import json
import os
import shutil
import threading

import numpy as np
import pytest
import soundfile
import torch

import nunatak
from helpers import NUNATAK, decode_here, last_checkpoint, refused, run, train_here
from nunatak.cli import import_icefall
from nunatak.errors import UserError
from nunatak.models.pretrained.icefall.checkpoint import read_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint
from support.small_models import load_asr_task

PLAIN, CAUSAL, TOKENS = "exp/pretrained.pt", "exp-causal/epoch-1.pt", "data/lang_bpe_40"
CHUNKS = {"whole": {}, "chunk-16-left-64": {"chunk_size": 16, "left_context_frames": 64}}
MODES = [(PLAIN, "whole"), (CAUSAL, "whole"), (CAUSAL, "chunk-16-left-64")]


@pytest.fixture
def theirs(real_data):
    return real_data / "zipformer"


@pytest.fixture
def convert(theirs, tmp_path):
    """convert(source) imports a path under `theirs`, or a state that it first saves."""

    def call(source, *flags):
        if isinstance(source, dict):
            torch.save(source, tmp_path / "edited.pt")
            source = tmp_path / "edited.pt"
        words = [theirs / source, "--lang-dir", theirs / TOKENS, "--output", tmp_path / "ours.pt"]
        import_icefall.main([str(word) for word in (*words, *flags)])
        return tmp_path / "ours.pt"

    return call


def without(state, *prefixes):
    return {"model": {k: t for k, t in state["model"].items() if not k.startswith(prefixes)}}


@pytest.mark.parametrize(("source", "mode"), MODES)
@torch.no_grad()
def test_outputs_are_icefalls_in_a_padded_batch(theirs, convert, source, mode):
    path = convert(source, "--tail-frames", 0)
    wanted = np.load((theirs / source).with_name("outputs.npz"))
    task = load_asr_task(load_checkpoint(path), path)
    if CHUNKS[mode]:
        task.model.encoder.limit_context(*CHUNKS[mode].values())
    clips = sorted(theirs.glob("wavs/*.flac"))
    rows = [
        torch.from_numpy(task.features.extract(soundfile.read(clip, dtype="float32")[0]))
        for clip in clips
    ]
    lengths = torch.tensor([len(row) for row in rows])
    found = task.model(torch.nn.utils.rnn.pad_sequence(rows, True, 9.0), lengths)
    assert len(clips) == 12
    for row, clip in enumerate(clips):
        for name, ours in (("encoder_out", found.hidden), ("ctc_log_probs", found.log_probs)):
            expected = wanted[f"{clip.stem}/{mode}/{name}"]
            np.testing.assert_allclose(ours[row, found.mask[row]], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "mode"), MODES)
def test_texts_are_icefalls(theirs, convert, source, mode):
    path, texts = convert(source), json.loads((theirs / source).with_name("texts.json").read_text())
    methods = {"ctc": "ctc-decoding"} | (
        {"transducer": "greedy_search"} if source == CAUSAL else {}
    )
    for head, method in methods.items():
        recognizer = nunatak.Recognizer(path, method=method, **CHUNKS[mode])
        for name, wanted in texts.items():
            transcript = recognizer.transcribe(theirs / f"wavs/{name}.flac")
            assert transcript.text == wanted[f"{mode}/{head}"]
            assert [word.text for word in transcript.words] == transcript.text.split()


@torch.no_grad()
def test_a_causal_models_input_is_padded_as_in_icefall_but_not_in_training(convert):
    paths = (convert(CAUSAL, *flags) for flags in ([], ["--tail-frames", 0]))
    usual, bare = (load_asr_task(load_checkpoint(path), path).model for path in paths)
    features = torch.randn(1, 101, 80)
    padded = torch.nn.functional.pad(features, (0, 0, 0, 30), value=np.log(1e-10))
    wanted = bare(padded, torch.tensor([131])).log_probs
    torch.testing.assert_close(usual(features, torch.tensor([101])).log_probs, wanted)
    assert usual.train().output_lengths(101) == bare.output_lengths(101)
    assert usual.identity() == bare.identity()  # So a run resumes with either.


def test_a_transducer_alone_gets_its_own_search(theirs, convert):
    path = convert(without(read_checkpoint(theirs / CAUSAL), "ctc_output"))
    assert nunatak.Recognizer(path).transcribe(theirs / "wavs/digits-01.flac").text == "NINE ZERO"
    with pytest.raises(UserError, match="no CTC output, or give --method one of: greedy_search"):
        nunatak.Recognizer(path, method="ctc-beam-search")


def test_chunks_that_a_model_cannot_use_are_refused(convert):
    with pytest.raises(UserError, match="is not causal"):
        nunatak.Recognizer(convert(PLAIN), chunk_size=16)
    with pytest.raises(UserError, match="Use multiples of 4"):
        nunatak.Recognizer(convert(CAUSAL), chunk_size=6)


@pytest.mark.slow
@pytest.mark.parametrize("source", [PLAIN, CAUSAL])
def test_fine_tuning_with_a_new_vocabulary(convert, work, source):
    path = convert(source)
    flags = ["--init-from", path, "--max-steps", 2, "--freeze-layers", 1, "--lr", 1e-4]
    assert train_here(work, *flags) == 0
    before, after = load_checkpoint(path)["model"], last_checkpoint(work / "exp")["model"]
    assert (len(before["output.bias"]), len(after["output.bias"])) == (40, 31)
    frozen, trained = (f"encoder.stacks.{n}.layers.0.norm.bias" for n in (0, 3))
    assert torch.equal(before[frozen], after[frozen])
    assert 0 < (before[trained] - after[trained]).abs().max() < 1e-3
    assert decode_here(work, "--num-workers", 0) == 0


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_refusals(theirs, convert, tmp_path):
    state = read_checkpoint(theirs / PLAIN)
    for source, flags, message in [
        (state | {"note": RunsCode(tmp_path / "ran")}, [], "could run code"),
        (without(state, "ctc_output"), [], "not a whole model"),
        (without(state, "encoder.encoders.1.encoder.layers.0.norm"), [], "norm.* is missing"),
        (PLAIN, ["--num-heads", 5], "do not fit the number of heads"),
        (PLAIN, ["--feature-scale", 2], "does not apply"),
    ]:
        with pytest.raises(UserError, match=message):
            convert(source, *flags)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "ours.pt").exists()


@pytest.fixture
def repository(theirs, tmp_path):
    for folder in ("exp", TOKENS):
        shutil.copytree(theirs / folder, tmp_path / "repository" / folder)
    shutil.copy(theirs / CAUSAL, tmp_path / "repository/exp/epoch-30.pt")
    return tmp_path / "repository"


def test_a_folder_gives_its_pretrained_model_and_else_its_last_epoch(repository, tmp_path):
    for is_causal in (False, True):
        import_icefall.main([str(repository), "--output", str(tmp_path / "ours.pt")])
        assert load_checkpoint(tmp_path / "ours.pt")["encoder"]["config"]["causal"] == is_causal
        (repository / PLAIN).unlink(missing_ok=True)


def test_a_repository_on_a_hub(repository, tmp_path):
    files = [str(p.relative_to(repository)) for p in repository.rglob("*") if p.is_file()]
    fetched = set()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("/resolve/main/")[2]
            listing = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            body = (repository / name).read_bytes() if name else json.dumps(listing).encode()
            fetched.add(name)
            self.send_response(200 if "someone/digits" in self.path else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", 40 * "a")
            self.send_header("ETag", f'"{len(body)}"')
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        options = {"env": hub | {"HF_HUB_CACHE": tmp_path / "cache"}, "cwd": tmp_path}
        command = [*NUNATAK, "import-icefall", "--output", "ours.pt"]
        assert "Its heads are: ctc." in run(*command, "someone/digits", **options)
        assert "from Hugging Face failed" in refused(*command, "someone/else", **options)
        server.shutdown()
    assert PLAIN in fetched and "exp/epoch-30.pt" not in fetched
