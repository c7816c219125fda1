"""Checkpoints, configs and results of format 1."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from helpers import ROOT
from released import measures
from released.measures import OTHER_MODELS, RUNS, exp_of, read_jsonl, recipe_of, step_figures, train
from released.probes import model_outputs, read_weights
from released.scripts import run_script
from released.tolerances import SAME_OUTPUT, SAME_STEP, SAME_TRAINED_OUTPUT, assert_same_steps

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stored")]

MODELS = [*RUNS, *OTHER_MODELS]


def checkpoint_of(name, expected):
    return Path(expected["runs"][name]["checkpoint"] if name in RUNS else name)


def assert_same_outputs(checkpoint, wanted, tolerance):
    found = measures.outputs(ROOT, checkpoint, model_outputs)
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        # One rounding step of a float32 is above 1e-6 for the largest of these values.
        np.testing.assert_allclose(found[name], array, rtol=1e-6, atol=tolerance, err_msg=name)


def decode(*flags):
    script = recipe_of(ROOT, "ctc") / "decode.py"
    place = ["--work-dir", "asr", "--num-workers", 0, "--test-sets", "test-clean"]
    return run_script(script, *place, *flags)


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_the_same_output(name, expected, expected_outputs):
    assert_same_outputs(checkpoint_of(name, expected), expected_outputs[name], SAME_OUTPUT)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "tts"])
def test_the_recognizer_gives_the_same_texts(name, expected, released_pruning):
    assert measures.best_texts(checkpoint_of(name, expected)) == expected["texts"][name]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_in_mid_epoch_to_the_same_end(name, expected, expected_outputs):
    run, exp = expected["runs"][name], exp_of(name)
    before = step_figures(exp)
    output = train(ROOT, name, exp)
    assert f"at step {run['step']}." in output
    assert "warning" not in output and "other settings" not in output, output
    assert step_figures(exp)[: len(before)] == before
    assert_same_steps(step_figures(exp, after=run["step"]), run["next_steps"])

    last = exp / f"checkpoint-{run['next_steps'][-1]['step']}.pt"
    summary = measures.weight_summary(read_weights(last))
    assert summary["count"] == run["final_weights"]["count"]
    assert summary == pytest.approx(run["final_weights"], rel=SAME_STEP)
    assert_same_outputs(last, expected_outputs[f"{name} resumed"], SAME_TRAINED_OUTPUT)


@pytest.mark.parametrize("name", ["ctc", "tts"])
def test_a_finished_run_has_nothing_to_do(name):
    exp = measures.work_of(name) / "exp"
    before = {path: path.read_bytes() for path in exp.glob("*.pt")}
    output = train(ROOT, name, exp)
    assert "nothing to do" in output and "warning" not in output, output
    assert {path: path.read_bytes() for path in exp.glob("*.pt")} == before


def test_a_new_run_takes_over_the_optimiser_state_and_the_step(expected):
    train(ROOT, "ctc", "asr/new", *measures.INIT_OPTIMIZER.split())
    assert_same_steps(step_figures(Path("asr/new")), expected["head_start"])


def test_an_old_epoch_is_averaged_with_a_new_one(expected_outputs):
    exp = exp_of("ctc")
    old_epoch = (exp / "epoch-1.pt").read_bytes()
    train(ROOT, "ctc", exp)
    decode("--exp-dir", exp, "--epoch", 2, "--avg", 2)
    assert (exp / "epoch-1.pt").read_bytes() == old_epoch
    assert_same_outputs(exp / "epoch-2-avg-2.pt", expected_outputs["average"], SAME_TRAINED_OUTPUT)


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_config_loads_with_its_values(name):
    config = exp_of(name) / "config.yaml"
    flags = ["--work-dir", measures.work_of(name), "--config", config, "--print-config"]
    if name == "fine_tuned":
        flags += ["--init-from", measures.START]  # A config never held this flag.
    printed = yaml.safe_load(run_script(recipe_of(ROOT, name) / "train.py", *flags))
    wanted = yaml.safe_load(config.read_text())
    assert {key: printed.get(key, "missing") for key in wanted} == wanted


@pytest.mark.parametrize("name", ["hc_ctc", "tts"])
def test_a_run_resumes_from_its_own_config(name, expected):
    run, exp = expected["runs"][name], exp_of(name)
    flags = ["--work-dir", measures.work_of(name), "--exp-dir", exp]
    script = recipe_of(ROOT, name) / "train.py"
    output = run_script(script, *flags, "--config", exp / "config.yaml")
    assert "warning" not in output, output
    assert_same_steps(step_figures(exp, after=run["step"]), run["next_steps"])


def test_a_run_on_a_config_whose_default_is_now_muon_resumes_with_adamw(expected):
    run, exp = expected["runs"]["ctc"], exp_of("ctc")
    values = yaml.safe_load((exp / "config.yaml").read_text())
    assert values.pop("optimizer") == "adamw"
    Path("on-tiny.yaml").write_text(yaml.safe_dump({"base": "tiny", **values}))
    flags = ["--work-dir", "asr", "--exp-dir", exp, "--config", "on-tiny.yaml"]
    output = run_script(recipe_of(ROOT, "ctc") / "train.py", *flags)
    assert "warning" not in output, output
    assert_same_steps(step_figures(exp, after=run["step"]), run["next_steps"])


@pytest.mark.parametrize("config", ["tiny", "small"])
def test_a_shared_config_has_its_released_values_with_adamw(config, expected):
    flags = ["--work-dir", "asr", "--optimizer", "adamw", "--config", config, "--print-config"]
    printed = yaml.safe_load(run_script(recipe_of(ROOT, "ctc") / "train.py", *flags))
    wanted = expected["configs"][f"egs/librispeech/ASR/conf/{config}.yaml"]
    changed = {key for key in wanted if printed.get(key) != wanted[key]}
    assert changed <= {"compile", "cuda-graphs", "overlap-copies"}  # These change only the speed.


def test_old_results_are_kept_and_shown_beside_a_new_one():
    exp = Path("asr/exp")
    old = read_jsonl(exp / "results.jsonl")
    recogs = {result["recogs"]: (exp / result["recogs"]).read_bytes() for result in old}
    decode()
    *kept, new = read_jsonl(exp / "results.jsonl")
    assert kept == old and new["recogs"] not in recogs
    assert {name: (exp / name).read_bytes() for name in recogs} == recogs
    report = (exp / "report.html").read_text()
    summary = (exp / "wer-summary-test-clean.txt").read_text()
    for shown in ("epoch-2-avg-2", "ctc-beam-search"):  # Each names one old result.
        assert shown in report and shown in summary
