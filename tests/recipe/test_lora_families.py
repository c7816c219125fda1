"""LoRA on each kind of pretrained model, from a folder and from a hub."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from forked import Ranks
from helpers import RECIPE, decode_here, last_checkpoint, same_weights, train_here
from nunatak import Recognizer
from nunatak.errors import EXIT_UNFINISHED, UserError
from nunatak.files import cache_folder, read_records
from nunatak.inference.export.folder import export_model
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.recipe.find import load_build
from nunatak.runtime.checkpoints.baseline import is_baseline
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.asr.task import AsrTask
from support import faults
from support.mock_hub import NAME, serving
from support.parakeet_models import save_parakeet
from support.wav2vec2_models import save_encoder
from support.whispers import save_whisper

pytestmark = pytest.mark.usefixtures("private_cache")

LORA = ["--use-lora", "true", "--lora-r", 2, "--lr", 0.01, "--warmup-steps", 1]
ENCODER = ["--init-modules", "encoder"]


def short_whisper(folder):
    """A random decoder never ends its text, so its limit sets the time that a search takes."""
    return save_whisper(folder, max_tokens=64)


MODELS = {
    "whisper": (short_whisper, []),
    "whisper-encoder": (short_whisper, ENCODER),
    "parakeet": (save_parakeet, []),
    "wav2vec2": (save_encoder, []),
    "wavlm": (lambda folder: save_encoder(folder, "WavLM"), []),  # Its attention calls no layer.
    "hubert-batch-norm": (lambda f: save_encoder(f, "Hubert", conv_pos_batch_norm=True), []),
}


def train_and_keep(work, *flags):
    """The model as it was in memory after the last step."""
    trainers = []

    def build(run):
        trainers.append(load_build(RECIPE)(run))
        return trainers[-1]

    assert train_here(work, *flags, build=build) == 0
    return trainers[-1].task.model.eval()


def weights_of(path):
    return AsrTask.from_checkpoint(path).model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_checkpoint_gives_the_trained_model_after_the_original_is_gone(
    work, corpus, tmp_path, kind
):
    (save, flags), folder, exp = MODELS[kind], tmp_path / "model", work / "exp"
    save(folder)
    adapted = train_and_keep(work, "--init-from", folder, *flags, *LORA, "--max-steps", 3)
    shutil.rmtree(folder)
    shutil.rmtree(cache_folder("models"))

    stored, last = last_checkpoint(exp)["model"], exp / "checkpoint-3.pt"
    frozen = {name for name, weight in adapted.named_parameters() if not weight.requires_grad}
    assert frozen and stored.keys() == adapted.state_dict().keys() - frozen
    assert all(tensor.any() for name, tensor in stored.items() if ".lora_b." in name)
    layers = (layer for layer in adapted.encoder.modules() if isinstance(layer, nn.Linear))
    unadapted = [layer for layer in layers if not layer.weight.requires_grad]
    assert len(unadapted) <= 1, "only the frozen front end's projection has no adapter"
    task = AsrTask.from_checkpoint(last)
    torch.testing.assert_close(dict(task.model.named_buffers()), dict(adapted.named_buffers()))
    inputs = torch.randn(1, 60, task.features.width), torch.tensor([60])
    torch.testing.assert_close(task.model(*inputs), adapted(*inputs), rtol=0, atol=1e-3)

    clip = next(corpus.rglob("*.flac"))
    text = Recognizer(last).transcribe(clip).text
    exported = export_model(last, tmp_path / "export", ["safetensors"])[-1]
    if kind in ("whisper", "parakeet"):
        export_model(last, tmp_path / "theirs", ["huggingface"])
        again = AsrTask.from_checkpoint(local_checkpoint(tmp_path / "theirs")).model
        name = max(name for name in frozen if name.endswith(".base_weight")).replace("base_", "")
        assert torch.equal(again.get_parameter(name), task.model.get_parameter(name))
    if kind == "parakeet":
        export_model(last, tmp_path / "onnx", ["onnx"])  # It compares the graph with the model.
    shutil.rmtree(exp)
    assert Recognizer(exported).transcribe(clip).text == text
    torch.testing.assert_close(weights_of(exported), task.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_whisper_adapts_both_halves_and_starts_further_runs(work, tmp_path):
    exp, flags = work / "exp", ["--init-from", short_whisper(tmp_path / "model"), *LORA]
    adapted = train_and_keep(work, *flags, "--max-steps", 3, "--save-every-n", 1)
    names = [name for name, weight in adapted.named_parameters() if weight.requires_grad]
    assert all(".lora_" in name for name in names)
    assert {name.partition(".")[0] for name in names} == {"encoder", "decoder"}
    last, weights = exp / "checkpoint-3.pt", weights_of(exp / "checkpoint-3.pt")
    assert weights["encoder.trained_frames"] > 0

    # Validation searches through the adapters, and decoding through the merged weights.
    tokens, memory = torch.randint(256, (2, 5)), torch.randn(2, 9, 16)
    cache = adapted.decoder.start(memory, None)
    stepped = torch.cat([adapted.decoder.step(t, cache) for t in tokens.split(1, dim=1)], dim=1)
    whole = AsrTask.from_checkpoint(last).model.decoder(tokens, memory, None)
    torch.testing.assert_close(stepped, whole, rtol=0, atol=1e-3)
    sets = ["--test-sets", "dev-clean-2", "--num-workers", 0]
    assert decode_here(work, *sets, "--iter", 3, "--avg", 2, "--method", "whisper-beam-search") == 0
    assert weights_of(exp / "iter-3-avg-2.pt")["encoder.trained_frames"] > 0

    further = ["--init-from", last, "--max-steps", 1, "--lr", 0]
    for number, more in enumerate([[], LORA[:4], ENCODER, [*ENCODER, *LORA[:4]]]):
        assert train_here(work, *further, *more, "--exp-dir", work / f"exp-{number}") == 0
    shutil.rmtree(exp)
    for number in range(4):
        found = weights_of(work / f"exp-{number}/checkpoint-1.pt")
        shared = {name for name in found.keys() & weights.keys() if "trained_frames" not in name}
        assert any(name.startswith("decoder.") for name in shared) == (number < 2)
        assert shared and all(torch.equal(found[name], weights[name]) for name in shared)


@pytest.mark.slow
def test_whispers_baseline_is_the_untouched_model_that_pads(work, tmp_path):
    def stopping_after_the_warm_up(run):  # Any training would beat a random model.
        trainer = load_build(RECIPE)(run)
        trainer._train_step = lambda steps: True
        return trainer

    folder, best = short_whisper(tmp_path / "model"), work / "exp/best-valid-error.pt"
    status = train_here(work, "--init-from", folder, *LORA, build=stopping_after_the_warm_up)
    assert status == EXIT_UNFINISHED
    assert is_baseline(load_checkpoint(best))
    original = local_checkpoint(folder)
    torch.testing.assert_close(weights_of(best), weights_of(original), rtol=0, atol=0)


@pytest.mark.slow
def test_whisper_on_two_ranks_resumes_bit_for_bit(work, tmp_path):
    start = local_checkpoint(short_whisper(tmp_path / "model"))
    flags = ["--init-from", start, *LORA, "--max-steps", 4]
    flags += ["--save-every-n", 2, "--average-period", 1]
    Ranks(work, *flags, "--exp-dir", work / "unbroken").succeed()
    assert Ranks(work, *flags, faults={0: faults.signal_at_step(3, signal.SIGKILL)}).wait([0])
    assert "Resuming" in Ranks(work, *flags).succeed()
    assert same_weights(work / "exp", work / "unbroken")
    ours, unbroken = (read_records(work / exp / "metrics.jsonl") for exp in ("exp", "unbroken"))
    assert ours[-1]["valid_averaged_loss"] == unbroken[-1]["valid_averaged_loss"]


def test_a_hub_model_is_not_copied_and_is_fetched_again_at_its_commit(work, tmp_path, monkeypatch):
    def forget_downloads():
        for folder in (tmp_path / "hub", cache_folder("models")):
            shutil.rmtree(folder)

    monkeypatch.chdir(tmp_path)
    last, upstream = work / "exp/checkpoint-2.pt", tmp_path / "upstream"
    with serving(monkeypatch, tmp_path / "hub") as hub:
        save_encoder(upstream)
        commit = hub.push(upstream)
        assert train_here(work, "--init-from", NAME, *LORA, "--max-steps", 2) == 0
        assert not (work / "exp/lora-base").exists()
        wanted, original = weights_of(last), shutil.copytree(upstream, tmp_path / "original")
        save_encoder(upstream, seed=1)
        hub.push(upstream)
        forget_downloads()
        Path(NAME).mkdir(parents=True)  # A flag would now name this folder.
        torch.testing.assert_close(weights_of(last), wanted, rtol=0, atol=0)

        hub.commits.clear()
        forget_downloads()
        with pytest.raises(UserError, match=f"(?s){NAME}@{commit} is gone.*lora-base.*404"):
            weights_of(last)
        (work / "exp/lora-base").mkdir()
        (work / "exp/lora-base/model").symlink_to(original)
        torch.testing.assert_close(weights_of(last), wanted, rtol=0, atol=0)
