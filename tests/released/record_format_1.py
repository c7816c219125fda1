"""Fills the current folder with the release's files, and records what the release makes of them.

`make_fixtures.py` runs this on the release's library, so its imports must keep the release's paths.
"""

# isort: skip_file

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import yaml

import nunatak
from nunatak.checkpoint import load_checkpoint
from nunatak.tasks.ctc import CtcTask
from nunatak.tasks.ctc_losses import attention_losses
from released import inputs, measures
from released.measures import exp_of, keep_only, recipe_of, step_figures, train, weight_summary
from released.scripts import run_script

RELEASE = Path(sys.argv[1])
arrays = {}


@torch.no_grad()
def model_outputs(path, features, lengths, tokens, token_counts):
    model = CtcTask.from_checkpoint(load_checkpoint(path), path).model.eval()
    encoded = model(features, lengths)
    if model.decoder is None:
        return encoded.log_probs[encoded.mask], None
    return encoded.log_probs[encoded.mask], attention_losses(model, encoded, tokens, token_counts)


def record_outputs(label, checkpoint):
    for name, array in measures.outputs(RELEASE, checkpoint, model_outputs).items():
        arrays[f"{label}:{name}"] = array


def record_run(name):
    """Leave a run as a kill in its second epoch would, and resume a copy of that to the end."""
    exp, resumed = exp_of(name), exp_of(name).with_name("resumed")
    train(RELEASE, name, exp)
    checkpoint, step = measures.cut_short(exp, *(["epoch-1.pt"] if name == "ctc" else []))
    record_outputs(name, checkpoint)

    shutil.copytree(exp, resumed)
    train(RELEASE, name, resumed)
    figures = step_figures(resumed, after=step)
    last = resumed / f"checkpoint-{figures[-1]['step']}.pt"
    record_outputs(f"{name} resumed", last)
    facts = {
        "checkpoint": str(checkpoint),
        "step": step,
        "next_steps": figures,
        "final_weights": weight_summary(load_checkpoint(last)["model"].values()),
    }
    if name in ("ctc", "tts"):
        finished = resumed.rename(resumed.with_name("exp"))
        if name == "ctc":
            decode(finished)
        keep_only(finished, last.name, "epoch-3.pt", "best-*.pt", "*.yaml", "*.jsonl", "*.txt")
    else:
        shutil.rmtree(resumed)
    return facts


def decode(exp):
    script = recipe_of(RELEASE, "ctc") / "decode.py"
    flags = ["--work-dir", "asr", "--num-workers", 0, "--test-sets", "test-clean"]
    run_script(script, *flags, "--epoch", 2, "--avg", 2)
    record_outputs("average", exp / "epoch-2-avg-2.pt")
    run_script(script, *flags, "--method", "ctc-beam-search", "--lm-scale", 0.25)


def record_head_start():
    exp = Path("asr/head-start")
    train(RELEASE, "ctc", exp, *measures.INIT_OPTIMIZER.split())
    figures = step_figures(exp)
    shutil.rmtree(exp)
    return figures


def record_configs():
    """What train.py --print-config gives for each config of each recipe."""
    return {
        str(config.relative_to(RELEASE)): yaml.safe_load(
            run_script(config.parents[1] / "train.py", "--config", config.stem, "--print-config")
        )
        for config in sorted(RELEASE.glob("egs/*/*/conf/*.yaml"))
    }


def main():
    assert Path(nunatak.__file__).is_relative_to(RELEASE), "another nunatak was imported"
    sys.dont_write_bytecode = True
    inputs.write_corpora()
    inputs.write_user_files(RELEASE)
    for name, flags in {
        "ctc": "--work-dir asr --corpus-dir LibriSpeech --vocab-size 30",
        "tts": "--work-dir tts --corpus-dir LJSpeech --valid-share 0.2",
    }.items():
        subprocess.run([recipe_of(RELEASE, name) / "prepare.sh", *flags.split()], check=True)
    runs = {name: record_run(name) for name in measures.RUNS}

    inputs.write_icefall_conformer(next(Path("asr/data").glob("lang_*")))
    inputs.write_wav2vec2()
    export = ["--checkpoint", runs["ctc"]["checkpoint"], "--output", "export"]
    run_script("nunatak", "export", *export, "--format", "safetensors")
    for name in measures.OTHER_MODELS:
        record_outputs(name, Path(name))
    recognisers = {name: run["checkpoint"] for name, run in runs.items() if name != "tts"}
    recognisers |= {name: name for name in measures.OTHER_MODELS}

    expected = {
        "runs": runs,
        "texts": {name: measures.best_texts(path) for name, path in recognisers.items()},
        "head_start": record_head_start(),
        "configs": record_configs(),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    np.savez("outputs.npz", **arrays)


if __name__ == "__main__":
    main()
