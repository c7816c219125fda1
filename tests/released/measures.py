"""The runs in the archive, and what is measured on them, with the release and with today's code."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import nunatak
from released.scripts import run_script

# Paths in these flags are relative to the unpacked archive, which must be the current folder.
OWN_MODEL = "model.py:Convolutional"
START = "asr/exp-ctc/epoch-1.pt"
RUNS = {
    "ctc": "--att-rate 0.3",
    "inter_ctc": "--model inter_ctc",
    "sc_ctc": "--model sc_ctc --optimizer adam --schedule noam",
    "hc_ctc": "--model hc_ctc --num-encoder-layers 3",
    "deepspeech": "--model deepspeech",
    "deepspeech2": "--model deepspeech2 --schedule onecycle",
    "own_model": f"--model {OWN_MODEL} --attention-dim 4",
    "cr_ctc": "--cr-ctc true --optimizer sgd --lr 0.3 --schedule plateau --plateau-patience 0 "
    "--valid-interval 1",
    "fine_tuned": f"--init-from {START} --freeze layers.*.attention",
    "tts": "",
}
INIT_OPTIMIZER = f"--init-from {START} --init-optimizer true --init-step true --max-steps 9"
OTHER_MODELS = ("icefall.pt", "wav2vec2.pt", "export/model.safetensors")
CLIP = "LibriSpeech/test-clean/13/1/13-1-0000.flac"
SAMPLES_PER_FRAME = 160  # A Hugging Face model takes its samples in rows of 10 ms.


def recipe_of(root, name):
    return root / ("egs/ljspeech/TTS" if name == "tts" else "egs/librispeech/ASR")


def work_of(name):
    return Path("tts" if name == "tts" else "asr")


def exp_of(name):
    return work_of(name) / f"exp-{name}"


def train(root, name, exp, *flags):
    """Run the train.py of the checkout `root`, with the flags of the run `name` and more."""
    work = work_of(name)
    place = ["--work-dir", work, "--exp-dir", exp, "--config", f"{work}.yaml"]
    return run_script(recipe_of(root, name) / "train.py", *place, *RUNS[name].split(), *flags)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def step_figures(exp, after=0):
    """The losses, rate and gradient norm of each step after step `after`."""
    return [
        {
            key: value
            for key, value in record.items()
            if key in ("step", "epoch", "lr", "grad_norm") or key.endswith("loss")
        }
        for record in read_jsonl(exp / "metrics.jsonl")
        if record["step"] > after and record["epoch"]  # The starting model's line has epoch 0.
    ]


def keep_only(exp, *patterns):
    for path in exp.iterdir():
        if not any(map(path.match, patterns)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def cut_short(exp, *also_kept):
    """Leave a run as a kill in its second epoch would. Returns its checkpoint and its step."""
    second_epoch = [record["step"] for record in step_figures(exp) if record["epoch"] == 2]
    step = second_epoch[1]
    assert step < second_epoch[-1], "the checkpoint must be from the middle of an epoch"
    checkpoint = exp / f"checkpoint-{step}.pt"
    keep_only(exp, checkpoint.name, "config.yaml", "inputs.json", "metrics.jsonl", *also_kept)
    lines = (exp / "metrics.jsonl").read_text().splitlines(keepends=True)
    (exp / "metrics.jsonl").write_text("".join(x for x in lines if json.loads(x)["step"] <= step))
    return checkpoint, step


def weight_summary(tensors):
    """Figures that depend on neither the names nor the order of the weights."""
    values = torch.cat([t.flatten().double() for t in tensors if t.is_floating_point()])
    return {
        "count": len(values),
        "sum_of_magnitudes": values.abs().sum().item(),
        "sum_of_squares": values.square().sum().item(),
    }


def fixed_batch(checkpoint):
    """Features, lengths, tokens and token counts. numpy never changes RandomState's numbers."""
    width = SAMPLES_PER_FRAME if "wav2vec2" in checkpoint.name else 80
    features = np.random.RandomState(0).normal(-6, 3, (2, 43, width))
    return (
        torch.from_numpy(features).float(),
        torch.tensor([43, 26]),
        torch.tensor([[5, 3, 9, 4, 0], [7, 6, 0, 0, 0]]),
        torch.tensor([4, 2]),
    )


def outputs(root, checkpoint, model_outputs):
    """A checkpoint's arrays by name: a recogniser's on the fixed batch, or a voice's mel."""
    if checkpoint.parts[0] == "tts":
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--checkpoint", checkpoint, "--output", f"{folder}/speech.wav"]
            flags += ["--text", "one red", "--save-mel", "true", "--max-seconds", 0.2]
            flags += ["--gate-threshold", 1, "--griffin-lim-iterations", 0]
            script = recipe_of(root, "tts") / "synthesize.py"
            run_script(script, "--work-dir", "tts", *flags, may_say="is cut off at")
            return {"mel": np.load(f"{folder}/speech.npy")}
    with mock.patch.dict(os.environ, NUNATAK_TRUST_MODEL=OWN_MODEL):
        log_probs, attention = model_outputs(checkpoint.resolve(), *fixed_batch(checkpoint))
    if attention is None:
        return {"log_probs": log_probs.numpy()}
    return {"log_probs": log_probs.numpy(), "attention_losses": attention.numpy()}


def best_texts(checkpoint):
    """Three texts for one clip. A model this small may hear nothing in its best one."""
    with (
        mock.patch.dict(os.environ, NUNATAK_TRUST_MODEL=OWN_MODEL),
        nunatak.Recognizer(checkpoint, method="ctc-beam-search", nbest=3) as recognizer,
    ):
        return list(recognizer.transcribe(CLIP).nbest)
