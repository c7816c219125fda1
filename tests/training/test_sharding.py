"""--shard-model, on gloo with real processes."""

import re
import shutil
import signal

import pytest
import torch

from forked import Ranks
from helpers import (
    ROOT,
    decode_here,
    finish,
    free_port,
    keep_one_dev_cut,
    last_checkpoint,
    run,
    same_weights,
    start,
    train_command,
    train_flags,
    train_here,
)
from nunatak.files import read_records
from nunatak.runtime.checkpoints.file import load_checkpoint
from support import faults
from support.small_models import ZIPFORMER
from support.wav2vec2_models import save_encoder
from support.whispers import talker

pytestmark = pytest.mark.usefixtures("private_cache")
KEY_BIAS = re.compile(r"(project_memory|attention\.project_in|k_proj)\.bias")
SHARDED = ["--shard-model", "true"]
SHORT = ["--max-steps", 4, "--save-every-n", 2, "--average-period", 1, "--max-duration", 6]


def train(work, name, *flags, ranks=2):
    return run(*train_command(work, "--exp-dir", work / name, "--world-size", ranks, *flags))


def assert_same_run(first, second, atol=1e-4):
    """The weights, their average, the optimiser's state, and what validation found."""
    one, other = (last_checkpoint(exp) for exp in (first, second))
    assert one["step"] == other["step"] and one.keys() == other.keys()
    assert one["average"]["count"] == other["average"]["count"]
    for pair in zip(*((s["model"], s["average"]["weights"]) for s in (one, other)), strict=True):
        # A bias on attention's keys has no gradient but rounding, which Adam scales up to a step.
        kept = [{k: t for k, t in each.items() if not KEY_BIAS.search(k)} for each in pair]
        torch.testing.assert_close(*kept, rtol=0, atol=atol)
    moments = (state["optimizer"]["state"] for state in (one, other))
    torch.testing.assert_close(*moments, rtol=0.01, atol=atol)
    one, other = (read_records(exp / "metrics.jsonl")[-1] for exp in (first, second))
    for key in ("loss", "grad_norm", *(key for key in one if key.endswith(("_loss", "ances")))):
        assert one[key] == pytest.approx(other[key], rel=1e-3)


def back_to(step, source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.pt"))
    shutil.copy(source / f"checkpoint-{step}.pt", target)


@pytest.mark.slow
def test_it_equals_ddp_and_each_resumes_from_the_other(work):
    # Three ranks divide no matrix evenly, need fillers, and validate unequally many batches.
    flags = ["--max-steps", 20, "--save-every-n", 10, "--average-period", 2, "--accum-grad", 2]
    flags += ["--grad-clip", 0.5, "--att-rate", 0.3, "--num-encoder-layers", 2, "--lr", 1e-3]
    flags += ["--max-duration", 6]
    train(work, "ddp", *flags, ranks=3)
    assert "sharded over 3 ranks" in train(work, "sharded", *flags, *SHARDED, ranks=3)
    assert_same_run(work / "ddp", work / "sharded")
    for source, name, more in (("sharded", "again", SHARDED), ("ddp", "from-ddp", SHARDED)):
        back_to(10, work / source, work / name)
        assert "at step 10" in train(work, name, *flags, *more, ranks=3)
    assert same_weights(work / "again", work / "sharded")
    assert_same_run(work / "from-ddp", work / "ddp")
    back_to(10, work / "sharded", work / "exp")
    assert train_here(work, *flags) == 0
    assert decode_here(work, "--test-sets", "test-clean", "--num-workers", 0) == 0


def as_flags(options):
    words = {k: ",".join(map(str, v)) if isinstance(v, tuple) else v for k, v in options.items()}
    return [word for k, v in words.items() for word in (f"--{k.replace('_', '-')}", v)]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_whisper_is_validated_first_and_tuned_as_under_ddp(work, tmp_path, lora):
    flags = ["--init-from", talker(tmp_path / "model", max_tokens=128), "--use-lora", lora, *SHORT]
    train(work, "ddp", *flags)
    train(work, "sharded", *flags, *SHARDED, "--activation-checkpointing", "true")
    assert_same_run(work / "ddp", work / "sharded")
    first = [read_records(work / name / "metrics.jsonl")[0] for name in ("ddp", "sharded")]
    assert first[0]["step"] == 0 and first[0]["valid_wer"] == first[1]["valid_wer"]
    best = [load_checkpoint(work / name / "best-valid-error.pt") for name in ("ddp", "sharded")]
    torch.testing.assert_close(best[0]["model"], best[1]["model"], rtol=0, atol=1e-4)
    back_to(2, work / "sharded", work / "again")
    train(work, "again", *flags, *SHARDED)
    assert same_weights(work / "again", work / "sharded")


@pytest.mark.slow
def test_training_goes_on_after_a_validation_in_which_a_rank_had_no_batch(work):
    keep_one_dev_cut(work)
    flags = [*SHORT, "--valid-interval", 1, "--num-encoder-layers", 3, "--dist-timeout", 10]
    train(work, "ddp", *flags)
    train(work, "sharded", *flags, *SHARDED)
    assert_same_run(work / "ddp", work / "sharded")


@pytest.mark.slow
def test_a_zipformer_transducer_in_bf16(work, tmp_path):
    (config := tmp_path / "zipformer.yaml").write_text("num-workers: 0\ntensorboard: false\n")
    options = {k: v for k, v in ZIPFORMER.items() if "decoder" not in k}
    flags = ["--config", config, *as_flags(options), *SHORT, "--use-transducer", "true"]
    flags += ["--precision", "bf16", "--optimizer", "sgd", "--decoder-dim", 8, "--joiner-dim", 8]
    train(work, "ddp", *flags)
    train(work, "sharded", *flags, *SHARDED)
    one, other = (last_checkpoint(work / name)["model"] for name in ("ddp", "sharded"))
    torch.testing.assert_close(one, other, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_another_vocabulary_and_frozen_layers(work, trained):
    flags = ["--init-from", trained / "exp/best-valid-error.pt", "--freeze-layers", 1, *SHORT]
    (tokens := work / "tokens.txt").write_text(
        "".join(f"{s} {i}\n" for i, s in enumerate(["<blk>", *"▁ABCDEFGHIJKLMNOPQRSTUVWXYZ"]))
    )
    flags += ["--tokenizer", tokens]
    train(work, "ddp", *flags)
    train(work, "sharded", *flags, *SHARDED)
    assert_same_run(work / "ddp", work / "sharded")


@pytest.mark.slow
def test_a_front_end_that_runs_per_row_and_an_inherited_optimiser(work, tmp_path):
    save_encoder(tmp_path / "model")
    train(work, "ddp", "--init-from", tmp_path / "model", *SHORT)
    flags = ["--init-from", work / "ddp/checkpoint-4.pt", "--init-optimizer", "true", *SHORT]
    flags += ["--init-vocabulary", "checkpoint", "--head-lr-scale", 30]
    train(work, "further", *flags)
    train(work, "sharded", *flags, *SHARDED, "--activation-checkpointing", "true")
    assert_same_run(work / "further", work / "sharded")


@pytest.mark.slow
def test_two_nodes_shard_within_each_and_share_no_disk(work):
    flags = [*SHORT, "--accum-grad", 2]
    train(work, "ddp", *flags, ranks=4)
    for _ in range(2):
        port, nodes = free_port(), []
        for node in range(2):
            own = train_flags(work, *flags, *SHARDED, "--exp-dir", work / f"node-{node}")
            launcher = ROOT / "tools/launch_node.sh", node, 2, "cpu:2"
            script = ROOT / "egs/librispeech/ASR/train.py"
            nodes.append(start(*launcher, script, *own, env={"MASTER_PORT": port}))
        assert "over 2 ranks, on each of 2 nodes" in "".join(map(finish, nodes))
        assert_same_run(work / "ddp", work / "node-0")
        for path in (work / "node-0").glob("*.pt"):
            if path.name != "checkpoint-2.pt":
                path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loss", "gradient"])
def test_one_ranks_bad_step_is_skipped_by_all(work, kind):
    flags = [*SHARDED, "--max-steps", 3, "--save-every-n", 1]
    Ranks(work, *flags, faults={1: faults.bad_loss([2], kind)}).succeed()
    first, second, third = (load_checkpoint(work / f"exp/checkpoint-{n}.pt") for n in (1, 2, 3))
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)
    torch.testing.assert_close(first["optimizer"]["state"], second["optimizer"]["state"])
    assert not torch.equal(second["model"]["output.weight"], third["model"]["output.weight"])


@pytest.mark.slow
def test_the_watchdog_names_a_frozen_rank(work):
    frozen = {1: faults.signal_at_step(2, signal.SIGSTOP)}
    ranks = Ranks(work, *SHARDED, "--num-epochs", 99, "--dist-timeout", 6, faults=frozen)
    assert "rank 1 stopped answering" in ranks.fail([0])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.no_memory_to_validate(), "validation of step 4, which is saved"),
        (faults.small_memory(100), "--activation-checkpointing true would save"),
    ],
)
def test_one_rank_out_of_memory_ends_all(work, fault, message):
    assert message in Ranks(work, *SHARDED, *SHORT, faults={1: fault}).fail()[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--optimizer", "muon"], "muon needs whole ones. Give --optimizer adamw"),
        (["--optimizer", "scaled-adam"], "scaled-adam needs whole ones"),
        (["--max-duration", "auto"], "Give a number"),
        (["--cuda-graphs", "true"], "Drop --cuda-graphs"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_the_data_is_read(tmp_path, flags, message):
    assert message in train_here(tmp_path, *SHARDED, *flags)
