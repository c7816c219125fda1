import copy
import math
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from forked import Ranks
from helpers import cuts_by_epoch, last_checkpoint, same_weights, train_here
from nunatak.data.cuts import read_manifest
from nunatak.files import read_records
from nunatak.prepare.records import write_manifest
from support import faults

TRAIN_CUTS = "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"
DEV_CUTS = "data/fbank/librispeech_cuts_dev-clean-2.jsonl.gz"


def test_max_steps_runs_across_epochs_and_writes_the_promised_files(work):
    flags = ["--max-steps", 25, "--save-every-n", 4, "--keep-last-k", 2, "--tensorboard", "YES"]
    assert train_here(work, *flags, "--valid-interval", 6) == 0
    exp = work / "exp"
    names = {
        "epoch-1.pt",
        "epoch-2.pt",
        "checkpoint-24.pt",
        "checkpoint-25.pt",
        "best-valid-error.pt",
        "best-valid-loss.pt",
    }
    assert {path.name for path in exp.glob("*.pt")} - {"epoch-3.pt"} == names
    assert {"format_version", "model"} <= torch.load(exp / "epoch-1.pt", weights_only=True).keys()
    metrics = read_records(exp / "metrics.jsonl")
    for line in metrics:
        assert {"step", "epoch", "loss", "lr", "audio_s_per_s", "data_wait"} <= line.keys()
        assert 0 <= line["data_wait"] <= 1
    assert metrics[-1]["epoch"] >= 3 and metrics[-1]["loss"] < metrics[0]["loss"]
    assert metrics[-1]["lr"] < 0.05 * max(line["lr"] for line in metrics)
    assert {6, 12, 25} <= {line["step"] for line in metrics if "valid_wer" in line}
    events = EventAccumulator(str(exp / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [m["step"] for m in metrics]
    assert "validation loss" in (exp / "log/log-train-rank-0.txt").read_text()

    again = ["--config", exp / "config.yaml", "--exp-dir", work / "again"]
    assert train_here(work, *again) == 0 and same_weights(exp, work / "again")


@pytest.mark.slow
@pytest.mark.parametrize(("world", "accumulation"), [(2, 2), (4, 1)])
def test_ranks_give_the_gradient_of_one_rank(work, world, accumulation):
    # A step of four batches from a plan of three, so one is a filler.
    flags = ["--dropout", 0, "--att-rate", 0.3, "--max-steps", 1, "--grad-clip", 0]
    flags += ["--max-duration", 36, "--num-buckets", 1]
    settings = {"many": (world, accumulation, []), "one": (1, 1, ["--max-duration", 200])}
    for name, (size, micro_batches, more) in settings.items():
        own = ["--exp-dir", work / name, "--accum-grad", micro_batches, *more]
        save = {0: faults.save_first_gradient(work / f"{name}.pt")}
        Ranks(work, *flags, *own, world=size, faults=save).succeed()
        assert len(cuts_by_epoch(work / name)[1]) == 41
    many, one = (torch.load(work / f"{name}.pt") for name in settings)
    torch.testing.assert_close(many, one, rtol=1e-3, atol=2e-5)
    losses = [read_records(work / name / "metrics.jsonl")[0]["loss"] for name in settings]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_gradient_is_clipped(work):
    save = {0: faults.save_first_gradient(work / "gradient.pt")}
    Ranks(work, "--max-steps", 1, "--grad-clip", 0.01, world=1, faults=save).succeed()
    norm = torch.nn.utils.get_total_norm(torch.load(work / "gradient.pt").values())
    assert norm == pytest.approx(0.01, rel=1e-3)
    assert read_records(work / "exp/metrics.jsonl")[0]["grad_norm"] > 0.1


@pytest.mark.parametrize("count", [1, 3, 7])
def test_validation_counts_each_utterance_once(work, count):
    write_manifest(work / DEV_CUTS, list(read_manifest(work / DEV_CUTS))[:count])
    flags = ["--max-steps", 1, "--lr", 0, "--max-duration", 4]
    Ranks(work, *flags).succeed()
    assert train_here(work, *flags, "--exp-dir", work / "one") == 0
    two, one = (read_records(work / name / "metrics.jsonl")[-1] for name in ("exp", "one"))
    assert two["valid_utterances"] == one["valid_utterances"] == count
    assert two["valid_loss"] == pytest.approx(one["valid_loss"], rel=1e-9)


def shortened(cut, frames, text):
    cut = copy.deepcopy(cut)
    cut |= {"id": f"short-{frames}-{len(text.split())}", "duration": frames / 100}
    cut["supervisions"][0]["text"] = text
    return cut


def test_unusable_cuts_are_left_out_counted_and_listed(work):
    cuts = list(read_manifest(work / TRAIN_CUTS))
    too_short = [shortened(cuts[0], n, "APPLE RIVER OPEN SUGAR SEVEN") for n in range(1, 13)]
    too_short.append(shortened(cuts[0], 16, "OPEN OPEN OPEN"))  # 4 output frames; it needs 5
    just_fitting = [shortened(cuts[0], 17, "OPEN OPEN OPEN"), shortened(cuts[0], 1, "OPEN")]
    write_manifest(work / TRAIN_CUTS, cuts + too_short + just_fitting)
    too_long = [cut for cut in cuts if cut["features"]["num_frames"] > 230]
    output = Ranks(
        work, "--max-duration", 2.3, "--num-epochs", 1, "--max-left-out-share", 0.9
    ).succeed()

    assert too_long and f"13 too short for the transcript, {len(too_long)} too long" in output
    rows = [line.split("\t") for line in (work / "exp/left-out.tsv").read_text().splitlines()]
    wanted = {c["id"]: "too short" for c in too_short} | {c["id"]: "too long" for c in too_long}
    assert {row[0]: row[2] for row in rows} == wanted
    trained = {cut["id"] for cut in cuts + just_fitting} - wanted.keys()
    assert set(cuts_by_epoch(work / "exp")[1]) == trained
    for line in read_records(work / "exp/metrics.jsonl"):
        assert math.isfinite(line["loss"]) and line["skipped_steps"] == 0


def test_no_usable_cut_is_the_error(work):
    message = train_here(work, "--max-duration", 0.3)
    assert "leave out 41 of 41 cuts" in message and "41 are too long" in message


@pytest.fixture(scope="session")
def baseline(build_once, prepared):
    def build(folder):
        assert train_here(shutil.copytree(prepared, folder), "--max-steps", 2) == 0

    return build_once("two-steps", build) / "exp"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--seed", 1],
        ["--speed-perturb", "false"],
        ["--enable-spec-aug", "false"],
        ["--spec-aug-time-warp-factor", 0],
        ["--on-the-fly-feats", "true"],
        ["--input-strategy", "OnTheFlyFeatures"],
        ["--shuffle", "false"],
        ["--bucketing-sampler", "false"],
        ["--num-buckets", 6],
        ["--lr-factor", 1],
        ["--precision", "bf16"],
        ["--weight-decay", 0.5],
    ],
    ids=lambda flags: flags[0],
)
def test_flag_changes_what_is_learned(work, baseline, flags):
    assert train_here(work, "--max-steps", 2, *flags) == 0
    assert not same_weights(work / "exp", baseline)
    assert all(t.isfinite().all() for t in last_checkpoint(work / "exp")["model"].values())


@pytest.mark.slow
def test_the_same_flags_in_another_folder_give_the_same_weights(work, baseline):
    assert train_here(work, "--max-steps", 2) == 0 and same_weights(work / "exp", baseline)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--max-duraton", 5], "Did you mean --max-duration?"),
        (["--gap", 1], "--num-buckets"),
        (["--drop-last", "true"], "every cut is used"),
        (["--return-cuts", "true"], "--log-cut-ids"),
        (["--full-libri", 1], "prepare.sh --size 960"),
        (["--enable-musan", "true"], "--musan-dir"),
        (["--use-multi-node", "true"], "torchrun"),
        (["--device", "cuda", "--local-rank", 99], "GPU"),
        (["--config", "huge"], "tiny"),
    ],
    ids=lambda value: str(value[0]),
)
def test_bad_flag_gets_advice(work, flags, advice):
    assert advice in train_here(work, *flags)
    assert not (work / "exp").exists()


def test_stage_run_before_its_inputs(work, tmp_path):
    assert "prepare.sh" in train_here(tmp_path / "empty")
    next(work.glob("data/lang_*")).rename(work / "elsewhere")
    assert "stage 2" in train_here(work)


def test_no_read_back_between_log_steps(work, monkeypatch):
    """On a GPU, each of these would wait for the device."""
    from nunatak.training.stepper import Stepper

    step, steps = Stepper.step, []

    def watched(*arguments):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            figures = step(*arguments)
        # Within an operator, a CPU kernel may read what a CUDA kernel leaves on the device.
        steps.append({event.name for event in profile.events() if event.cpu_parent is None})
        return figures

    monkeypatch.setattr(Stepper, "step", watched)
    assert train_here(work, "--max-steps", 2, "--att-rate", 0.3) == 0
    assert "aten::linear" in steps[1]
    assert not steps[1] & {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::equal"}
