"""Checkpoints, configs, remembered flags and results of format 2."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from helpers import ROOT, run
from released import format_2, measures
from released.format_2 import RUNS
from released.measures import exp_of, read_jsonl, recipe_of, step_figures
from released.probes import read_weights
from released.scripts import run_script
from released.tolerances import SAME_OUTPUT, SAME_STEP, assert_same_steps

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("stored_2")]


@pytest.mark.parametrize("name", [name for name in RUNS if name != "tts"])
def test_a_checkpoint_gives_the_recorded_transcripts(name, expected_2, released_pruning):
    recorded = expected_2["runs"][name]
    assert format_2.transcripts(name, recorded["checkpoint"]) == recorded["transcripts"]


def test_a_voice_gives_the_recorded_mel_spectrogram(expected_2):
    found = measures.outputs(ROOT, Path(expected_2["runs"]["tts"]["checkpoint"]), None)
    np.testing.assert_allclose(found["mel"], np.load("mel.npy"), rtol=1e-6, atol=SAME_OUTPUT)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_in_mid_epoch_to_the_same_end(name, expected_2):
    recorded, exp = expected_2["runs"][name], exp_of(name)
    stored_keys = torch.load(recorded["checkpoint"])["model"].keys()
    output = format_2.train(ROOT, name, exp)
    assert f"at step {recorded['step']}." in output
    assert "warning" not in output and "other settings" not in output, output
    assert_same_steps(step_figures(exp, after=recorded["step"]), recorded["next_steps"])
    last = exp / f"checkpoint-{recorded['next_steps'][-1]['step']}.pt"
    assert torch.load(last)["model"].keys() == stored_keys
    summary = measures.weight_summary(read_weights(last))
    assert summary == pytest.approx(recorded["final_weights"], rel=SAME_STEP)


def changed_values(script, flags, wanted):
    """The keys of `wanted` to which --print-config gives another value, with both values."""
    printed = yaml.safe_load(run_script(script, *flags, "--print-config"))
    pairs = {key: (value, printed.get(key, "missing")) for key, value in wanted.items()}
    if pairs.get("encoder") == (None, "conformer"):  # null stood for the Conformer.
        del pairs["encoder"]
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


@pytest.mark.parametrize("name", ["muon", "zipformer", "transducer", "own_model", "tts"])
def test_a_run_resumes_from_its_own_config(name, expected_2):
    recorded, exp = expected_2["runs"][name], exp_of(name)
    flags = ["--work-dir", measures.work_of(name), "--exp-dir", exp]
    output = run_script(recipe_of(ROOT, name) / "train.py", *flags, "--config", exp / "config.yaml")
    assert "warning" not in output, output
    assert_same_steps(step_figures(exp, after=recorded["step"]), recorded["next_steps"])


def test_the_configs_of_copied_recipes_keep_their_values(expected_2):
    changed = {}
    for call, wanted in expected_2["configs"].items():
        recipe, *flags = call.split()
        changed[call] = changed_values(Path(recipe, "train.py").absolute(), flags, wanted)
    assert len(changed) > 20
    # These shared configs were corrected on purpose, as CHANGELOG.md says.
    corrected = {
        "egs/aishell/ASR --config icefall": {"enable-musan", "precision", "tail-frames"},
        "egs/librispeech/ASR --config medium": {"lr-epochs"},
    }
    assert {c: v for c, v in changed.items() if v.keys() - corrected.get(c, ())} == {}


@pytest.mark.parametrize("work", ["asr", "tts"])
def test_run_sh_recalls_the_training_flags_and_keeps_the_model(work):
    before = {path: path.read_bytes() for path in Path(work).glob("exp/*.pt")}
    for _ in range(2):  # The second call reads what the first one has migrated.
        output = run(ROOT / "run.sh", "--work-dir", work, "--stage", 3, "--stop-stage", 3)
        recalled = " ".join(format_2.REMEMBERED_FLAGS) if work == "asr" else "exp/config.yaml"
        assert recalled in output and "nothing to do" in output, output
    assert {path: path.read_bytes() for path in Path(work).glob("exp/*.pt")} == before


def test_decoding_again_gives_the_stored_results_and_keeps_them():
    exp = Path("asr/exp")
    old = read_jsonl(exp / "results.jsonl")
    recogs = [(exp / result["recogs"]).read_text() for result in old]
    script = recipe_of(ROOT, "conformer") / "decode.py"
    run_script(script, "--work-dir", "asr", "--num-workers", 0, "--method", format_2.BEAM)
    results = read_jsonl(exp / "results.jsonl")
    kept, new = results[: len(old)], results[len(old) :]
    assert kept == old and [result["errors"] for result in new] == [r["errors"] for r in old]
    assert [(exp / result["recogs"]).read_text() for result in new] == recogs
