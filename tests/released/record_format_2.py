"""Fills the current folder with files of format 2, and records what their release makes of them.

`make_fixtures.py` runs this on the library of d000782.
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml

import nunatak
from released import format_2, measures
from released.make_fixtures import ARCHIVES
from released.measures import exp_of, recipe_of, step_figures, weight_summary
from released.scripts import run_script

RELEASE = Path(sys.argv[1])
FROM_FORMAT_1 = ("LibriSpeech", "LJSpeech", "asr.yaml", "tts.yaml", "model.py")
# These flags choose among the overlays of the shared configs.
CHOICES = [
    "",
    "--optimizer adamw",
    "--encoder zipformer",
    "--model deepspeech",
    "--model deepspeech2",
    "--use-transducer true",
]


def write_user_files():
    with tarfile.open(ARCHIVES[1]) as archive:
        members = [member for member in archive if member.name.split("/")[0] in FROM_FORMAT_1]
        archive.extractall(members=members, filter="data")
    values = yaml.safe_load(Path("asr.yaml").read_text())
    del values["lr"]
    Path("on-tiny.yaml").write_text(yaml.safe_dump({"base": "tiny", **values}))
    shutil.copytree(RELEASE / "egs", "egs", ignore=shutil.ignore_patterns("__pycache__", "*.md"))


def write_pretrained_models():
    """Two Hugging Face folders with random weights."""
    torch.manual_seed(0)
    sizes = {"encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 4}
    unused = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 2}
    ids = dict.fromkeys(("pad", "bos", "eos", "decoder_start"), 0)
    unused |= {f"{name}_token_id": number for name, number in ids.items()}
    config = transformers.WhisperConfig(d_model=4, vocab_size=4, **sizes, **unused)
    transformers.WhisperModel(config).save_pretrained("whisper")

    symbols = ["<pad>", "<s>", "<unk>", "|", *"BDEGINOPRSTUW"]
    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(4,) * 7,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        vocab_size=len(symbols),
        initializer_range=0.3,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained("huggingface")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("huggingface")
    Path("huggingface/vocab.json").write_text(json.dumps({s: i for i, s in enumerate(symbols)}))


def run_pipelines():
    """Leave each of the three files in which the release remembered flags."""

    def run(*flags):
        subprocess.run([RELEASE / "run.sh", *flags], check=True)

    flags = "--work-dir asr --corpus-dir LibriSpeech --vocab-size 30 --config asr.yaml"
    run(*flags.split(), "--method", format_2.BEAM, "--", *format_2.REMEMBERED_FLAGS)
    flags = "--work-dir tts --recipe ljspeech --corpus-dir LJSpeech --valid-share 0.2"
    run(*flags.split(), "--config", "tts.yaml", "--stop-stage", "2")
    script = recipe_of(RELEASE, "tts") / "train.py"
    run_script(script, "--work-dir", "tts", "--config", "tts.yaml", *format_2.REMEMBERED_FLAGS)
    run("--work-dir", "tts", "--stage", "3", "--stop-stage", "3")
    assert Path("tts/data/train.yaml").is_file()
    for exp in map(Path, ("asr/exp", "tts/exp")):
        measures.keep_only(exp, "checkpoint-2.pt", "best-*.pt", "*.yaml", "*.json*", "*.txt")


def record_run(name):
    """Leave a run as a kill in its second epoch would, and resume a copy of that to the end."""
    exp, resumed = exp_of(name), exp_of(name).with_name("resumed")
    format_2.train(RELEASE, name, exp)
    checkpoint, step = measures.cut_short(exp)
    shutil.copytree(exp, resumed)
    format_2.train(RELEASE, name, resumed)
    figures = step_figures(resumed, after=step)
    last = resumed / f"checkpoint-{figures[-1]['step']}.pt"
    facts = {
        "checkpoint": str(checkpoint),
        "step": step,
        "transcripts": format_2.transcripts(name, checkpoint),
        "next_steps": figures,
        "final_weights": weight_summary(torch.load(last)["model"].values()),
    }
    shutil.rmtree(resumed)
    return facts


def record_configs():
    """By its arguments, what train.py --print-config gives in each recipe."""
    calls = [
        f"{path.parents[1]} --config {path.stem}" for path in Path("egs").glob("*/*/conf/*.yaml")
    ]
    calls += [f"egs/fsdd/ASR --config tiny {flags}".strip() for flags in CHOICES]
    calls += [f"egs/librispeech/ASR --config {name}" for name in ("small", "medium", "large")]
    printed = {}
    for call in sorted(set(calls)):
        recipe, *flags = call.split()
        script = Path(recipe, "train.py").absolute()
        printed[call] = yaml.safe_load(run_script(script, *flags, "--print-config"))
    return printed


def record_names():
    """The names of docs/python-api.md, by module."""
    top, modules = (RELEASE / "docs/python-api.md").read_text().split("## In modules")
    rows = [("nunatak", " ".join(re.findall(r"^\| (`.*?) \|", top, re.MULTILINE)))]
    rows += re.findall(r"^\| `(\S+)` \| (.*) \|", modules, re.MULTILINE)
    return {module: re.findall(r"`(\w+)`", names) for module, names in rows}


def main():
    assert Path(nunatak.__file__).is_relative_to(RELEASE), "another nunatak was imported"
    sys.dont_write_bytecode = True
    write_user_files()
    write_pretrained_models()
    configs = record_configs()
    run_pipelines()
    expected = {
        "folder": str(Path.cwd()),
        "runs": {name: record_run(name) for name in format_2.RUNS},
        "configs": configs,
        "names": record_names(),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    voice = Path(expected["runs"]["tts"]["checkpoint"])
    np.save("mel.npy", measures.outputs(RELEASE, voice, None)["mel"])


if __name__ == "__main__":
    main()
