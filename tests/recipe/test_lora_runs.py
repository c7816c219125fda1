"""--use-lora: what trains, what is stored, and how the base model is found again."""

import shutil
import signal

import pytest
import torch
import yaml

from forked import Ranks
from helpers import MICRO, RECIPE, decode_here, last_checkpoint, same_weights, train_here
from nunatak import Recognizer
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.inference.export.folder import export_model
from nunatak.recipe.find import load_build
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint
from nunatak.tasks.asr.task import AsrTask
from support import faults

LORA = ["--use-lora", "true", "--lora-r", 2]
SAME_TOKENS = ["--init-vocabulary", "checkpoint"]


@pytest.fixture
def start(trained, tmp_path):
    (tmp_path / "other").mkdir()
    return shutil.copy(trained / "exp/epoch-10.pt", tmp_path / "other/start.pt")


def weights_of(path):
    return AsrTask.from_checkpoint(path).model.state_dict()


def assert_equal_weights(path, wanted):
    torch.testing.assert_close(weights_of(path), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_only_adapters_and_new_weights_train_and_are_stored(work, start, optimizer):
    trainers = []

    def build(run):
        trainers.append(load_build(RECIPE)(run))
        return trainers[0]

    flags = ["--init-from", start, *LORA, "--tokenizer", "char", "--freeze-layers", 1]
    assert train_here(work, *flags, "--optimizer", optimizer, "--max-steps", 2, build=build) == 0
    model, state = trainers[0].task.model, last_checkpoint(work / "exp")
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    adapters = {name for name in trained if ".lora_" in name}
    by_token = {"output.weight", "output.bias", "decoder.embedding.weight"}
    assert trained - adapters == by_token | {"decoder.output.weight", "decoder.output.bias"}
    assert {".".join(name.split(".")[:3]) for name in adapters} == {
        "encoder.layers.1",
        "decoder.layers.0",
    }
    buffers = {"encoder.feature_norm.mean", "encoder.feature_norm.std"}
    assert state["model"].keys() == state["average"]["weights"].keys() == trained | buffers
    assert sum(len(group["params"]) for group in state["optimizer"]["param_groups"]) == len(trained)
    for path in (work / "exp").glob("*.pt"):
        assert path.stat().st_size < start.stat().st_size / 4

    before, after = weights_of(start), weights_of(work / "exp/checkpoint-2.pt")
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {name.replace("lora_a.", "").replace("lora_b.", "") for name in trained}
    features = torch.randn(1, 60, 80), torch.tensor([60])
    plain = AsrTask.from_checkpoint(work / "exp/checkpoint-2.pt").model
    assert not any("lora" in type(module).__module__ for module in plain.modules())
    torch.testing.assert_close(plain(*features), model.eval()(*features), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_it_learns_and_every_consumer_outlives_the_starting_checkpoint(
    work, trained, corpus, tmp_path
):
    start, exp = shutil.copy(trained / "exp/epoch-2.pt", tmp_path / "start.pt"), work / "exp"
    assert train_here(work, "--init-from", start, *LORA, *SAME_TOKENS, "--average-period", 1) == 0
    first, *_, last = read_records(exp / "metrics.jsonl")
    assert last["valid_loss"] < first["valid_loss"]
    start.unlink()

    sets = ["--test-sets", "dev-clean-2", "--num-workers", 0]
    assert decode_here(work, *sets, "--epoch", 2, "--use-averaged-model", "false") == 0
    error_rate = read_records(exp / "results.jsonl")[-1]["error_rate"]
    assert error_rate == pytest.approx(last["valid_wer"], abs=0.01)
    assert decode_here(work, *sets, "--avg", 2) == 0
    assert "lora" in load_checkpoint(exp / "epoch-2-avg-2.pt")
    best, clip = exp / "best-valid-loss.pt", next(corpus.rglob("*.flac"))
    text, weights = Recognizer(best).transcribe(clip).text, weights_of(best)
    exported = export_model(best, tmp_path / "export", ["safetensors"])[-1]
    further = ["--init-from", best, *SAME_TOKENS, "--max-steps", 1, "--lr", 0]
    assert train_here(work, *further, "--exp-dir", work / "full") == 0
    assert train_here(work, *further, *LORA, "--exp-dir", work / "again") == 0
    shutil.rmtree(exp)
    assert Recognizer(exported).transcribe(clip).text == text
    for path in (exported, work / "full/checkpoint-1.pt", work / "again/checkpoint-1.pt"):
        assert_equal_weights(path, weights)


def test_the_base_is_found_by_its_hash_or_the_error_says_how(work, start, trained, tmp_path):
    assert train_here(work, "--init-from", start, *LORA, *SAME_TOKENS, "--max-steps", 2) == 0
    wanted = weights_of(work / "exp/checkpoint-2.pt")
    alone = shutil.copy(work / "exp/checkpoint-2.pt", tmp_path / "alone.pt")
    (own_copy,) = work.glob("exp/lora-base/*.pt")
    own_copy.write_bytes(own_copy.read_bytes()[:-99])
    assert_equal_weights(alone, wanted)  # from `start`
    original = start.rename(tmp_path / "moved.pt")
    for replacement in (trained / "exp/epoch-9.pt", alone):
        shutil.copy(replacement, start)
        with pytest.raises(UserError, match=r"is gone or has changed\. Put that model") as error:
            weights_of(alone)
        assert f"{start} has other weights" in str(error.value) and "damaged" in str(error.value)
    (tmp_path / "lora-base").mkdir()
    (tmp_path / "lora-base/any-name.pt").symlink_to(original)
    assert_equal_weights(alone, wanted)

    shutil.copy(original, start)
    assert train_here(work, "--init-from", start, *LORA, *SAME_TOKENS, "--max-steps", 3) == 0
    start.unlink()
    moved = shutil.move(work / "exp", tmp_path / "elsewhere")
    assert_equal_weights(moved / "checkpoint-2.pt", wanted)  # The resumed run mended its copy.


@pytest.mark.slow
def test_a_resume_checks_the_base_and_the_adapters(work, start, tmp_path):
    flags = ["--init-from", start, *LORA, *SAME_TOKENS, "--max-steps", 4, "--save-every-n", 2]
    assert train_here(work, *flags) == 0
    unbroken = shutil.copytree(work / "exp", tmp_path / "unbroken")
    for path in work.glob("exp/*.pt"):
        if load_checkpoint(path)["step"] > 2:
            path.unlink()
    assert "--lora-alpha 4.0 (was 16.0)" in train_here(work, *flags, "--lora-alpha", 4)
    assert "--use-lora False (was True)" in train_here(work, *flags[:2], *flags[6:])
    state = load_checkpoint(start)
    state["model"]["encoder.feature_norm.mean"] += 1
    save_checkpoint(start, state | {"prefers_average": False})
    changed = train_here(work, *flags)
    start.unlink()
    (own_copy,) = work.glob("exp/lora-base/*.pt")
    for message in (changed, train_here(work, *flags)):
        assert message.endswith(f"give the run's own copy: --init-from {own_copy}")
    assert train_here(work, *flags, "--init-from", own_copy) == 0
    assert same_weights(work / "exp", unbroken)

    restart = ["--init-from", own_copy, "--lora-r", 3, "--if-changed", "restart"]
    assert train_here(work, *flags, *restart) == 0
    shutil.rmtree(work / "exp")
    assert_equal_weights(
        work / "exp.old-1/checkpoint-4.pt", weights_of(unbroken / "checkpoint-4.pt")
    )


@pytest.mark.slow
def test_two_ranks_resume_bit_for_bit(work, start):
    flags = ["--init-from", start, *LORA, "--max-steps", 5, "--save-every-n", 2]
    flags += ["--tokenizer", "char", "--average-period", 1]
    Ranks(work, *flags, "--exp-dir", work / "unbroken").succeed()
    assert Ranks(work, *flags, faults={0: faults.signal_at_step(4, signal.SIGKILL)}).wait([0])
    assert "Resuming" in Ranks(work, *flags).succeed()
    ours, unbroken = (last_checkpoint(work / exp) for exp in ("exp", "unbroken"))
    assert same_weights(work / "exp", work / "unbroken")
    torch.testing.assert_close(ours["average"], unbroken["average"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("config", "flags", "wanted"),
    [
        ("lr: 0.00001", LORA, ("adamw", 0.001)),
        ("", [*LORA, "--lr", 0.004], ("adamw", 0.004)),
        ("use-lora: true\nlr: 0.002", [], ("adamw", 0.002)),
        ("if use-lora is true:\n  lr: 0.002", LORA, ("adamw", 0.002)),
        ("if use-lora is true:\n  lr: 0.002", [], ("adamw", 0.003)),
        ("optimizer: scaled-adam\nlr: 0.045\nuse-lora: true", [], ("adamw", 0.001)),
        ("optimizer: scaled-adam\nlr: 0.045", [*LORA, "--lr", 0.004], ("adamw", 0.004)),
    ],
)
def test_the_learning_rate_is_loras_unless_one_was_chosen_for_it(
    start, tmp_path, capsys, config, flags, wanted
):
    (path := tmp_path / "mine.yaml").write_text(f"base: {MICRO}\n{config}\n")
    common = ["--init-from", start, "--config", path, "--print-config"]
    assert train_here(tmp_path, *common, *flags) == 0
    printed = capsys.readouterr().out
    assert tuple(map(yaml.safe_load(printed).get, ("optimizer", "lr"))) == wanted
    path.write_text(printed)
    assert train_here(tmp_path, *common) == 0 and capsys.readouterr().out == printed


def test_refusals(work, start):
    for flags, message in [
        ([*LORA, "--optimizer", "scaled-adam"], "Give --optimizer adamw"),
        ([*LORA, "--init-optimizer", "true"], "Leave out --init-optimizer"),
        (["--lora-r", 4], "--lora-r has no effect with --use-lora false"),
        ([*LORA, "--tokenizer", "char", "--freeze", "encoder", "decoder"], "no linear layer"),
    ]:
        assert message in train_here(work, "--init-from", start, *flags)
    assert "--use-lora applies only with --init-from" in train_here(work, "--use-lora", "true")
