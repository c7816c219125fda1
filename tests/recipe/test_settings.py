"""What a command line resolves to: the configs' sections, --help, and the rule of resuming."""

import re
import shutil

import pytest
import torch
import yaml

from helpers import ROOT, run_main, same_weights
from nunatak.files import read_records
from nunatak.recipe.scripts import decode_main, synthesize_main, train_main
from nunatak.runtime.checkpoints.file import load_checkpoint

FSDD = ROOT / "egs/fsdd/ASR"


@pytest.fixture
def output(capsys, tmp_path):
    def call(flags, main=train_main, **keywords):
        assert run_main(main, ["--work-dir", tmp_path, *flags.split()], **keywords) == 0
        return capsys.readouterr().out

    return call


@pytest.fixture
def printed(output):
    return lambda flags, **keywords: yaml.safe_load(output(f"{flags} --print-config", **keywords))


def defaults_in(help_text):
    entries = re.findall(r"^  --([a-z0-9-]+)(.*(?:\n   .*)*)", help_text, re.MULTILINE)
    ends = {name: re.search(r"\(default: (.*)\)$", text) for name, text in entries}
    return {name: end and end[1] for name, end in ends.items()}


@pytest.mark.parametrize(
    ("flags", "main", "wanted", "absent"),
    [
        (
            "--config tiny",
            train_main,
            {"optimizer": "muon", "lr": "0.008", "encoder": "conformer", "nhead": "4"},
            "num-heads",
        ),
        (
            "--config tiny --encoder zipformer --optimizer adamw",
            train_main,
            {"lr": "0.003", "cnn-module-kernel": "15,7,15", "encoder-dim": "96"},
            "nhead",
        ),
        ("--max-steps 9", train_main, {"max-steps": "9", "num-epochs": None}, "rnn-dim"),
        ("--config medium", train_main, {"optimizer": "scaled-adam", "lr": "0.045"}, "drop-last"),
        ("--method modified_beam_search", decode_main, {"beam-size": "4"}, "num-paths"),
        ("--config tiny --max-seconds 3", synthesize_main, {"max-seconds": "3.0"}, "lang-dir"),
    ],
)
def test_help_shows_the_chosen_parts_flags_with_the_values_in_force(
    output, flags, main, wanted, absent
):
    recipe = {"recipe": ROOT / "egs/ljspeech/TTS"} if main is synthesize_main else {}
    short, full = (output(f"{flags} {each}", main, **recipe) for each in ("--help", "--help-all"))
    assert wanted.items() <= defaults_in(short).items() <= defaults_in(full).items()
    assert absent in defaults_in(full).keys() - defaults_in(short).keys()
    assert len(short.splitlines()) <= 85


FROM_SCRATCH = sorted(p for p in ROOT.glob("shared/conf/*.yaml") if p.stem != "whisper")


@pytest.mark.parametrize("path", FROM_SCRATCH, ids=lambda p: p.stem)
def test_a_shared_config_runs_what_it_says(printed, path):
    keys = yaml.safe_load(path.read_text())
    said = {k: v for k, v in keys.items() if k != "base" and not k.startswith("if ")}
    assert "base" in keys or {"encoder", "optimizer", "lr"} <= said.keys()
    runs = {
        name: ",".join(map(str, value)) if isinstance(value, list) else value
        for name, value in printed(f"--config {path.stem}").items()
    }
    assert {name: runs[name] for name in said} == said


def test_a_models_section_lies_between_a_config_and_what_builds_on_it(printed, tmp_path):
    section = {"model": "deepspeech", "rnn-dim": 160, "num-epochs": 12, "encoder": None}
    deepspeech = printed("--config tiny") | section | {"optimizer": "adamw", "lr": 0.002}
    assert printed("--config tiny --model deepspeech") == deepspeech
    assert printed("--config tiny-deepspeech") == deepspeech
    (tmp_path / "mine.yaml").write_text("base: tiny\nmodel: deepspeech\nlr: 0.5\n")
    assert printed(f"--config {tmp_path}/mine.yaml") == deepspeech | {"lr": 0.5}


def test_a_recipes_edition_of_a_shared_config_tunes_the_model_that_it_chooses(printed, tmp_path):
    recipe = shutil.copytree(FSDD, tmp_path / "mine/ASR", ignore=shutil.ignore_patterns("data"))

    def values(text, flags=""):
        (recipe / "conf/tiny.yaml").write_text(f"base: tiny\nlr: 0.5\nfeedforward-dim: 64\n{text}")
        settings = printed(f"--config tiny {flags}", recipe=recipe)
        return settings["lr"], settings["feedforward-dim"]

    assert values("") == values("", "--optimizer adamw") == (0.5, 64)
    assert values("", "--encoder zipformer") == (0.5, [192])
    assert values("encoder: zipformer") == (0.5, [64])


OWN_METHOD = """
import dataclasses
import nunatak

@dataclasses.dataclass(frozen=True)
class Sampling(nunatak.Method):
    name, head = "sampling", "ctc"
    temperature: float = nunatak.option(1.0, "Temperature.")

METHODS = [Sampling]
"""


def test_train_py_accepts_a_configs_keys_for_the_recipes_own_method(printed, tmp_path):
    recipe = shutil.copytree(FSDD, tmp_path / "own/ASR", ignore=shutil.ignore_patterns("data"))
    (recipe / "decode.py").write_text(OWN_METHOD)
    (recipe / "conf/warm.yaml").write_text("temperature: 2\nseed: 3")
    (recipe / "conf/typo.yaml").write_text("temprature: 2")
    assert printed("--config warm", recipe=recipe)["seed"] == 3
    assert "Did you mean temperature?" in run_main(train_main, ["--config", "typo"], recipe)


def test_a_stored_variant_beside_a_users_config_applies_with_a_warning(tmp_path, capsys):
    def seed_and_log(*flags):
        words = ["--config", tmp_path / "mine.yaml", "--print-config", *flags]
        assert run_main(train_main, words) == 0
        text, log = capsys.readouterr()
        return yaml.safe_load(text)["seed"], log

    (tmp_path / "mine.yaml").write_text("base: tiny\nseed: 1\n")
    for choice, seed in (("zipformer", 2), ("conformer", 3), ("transducer", 4)):
        (tmp_path / f"mine-{choice}.yaml").write_text(f"base: mine\nseed: {seed}\n")
    assert seed_and_log() == (1, "")
    seed, log = seed_and_log("--encoder", "zipformer")
    assert seed == 2 and "into mine.yaml, under `if encoder is zipformer:`" in log
    assert seed_and_log("--encoder", "zipformer", "--use-transducer", "true")[0] == 4


def test_only_causal_implies_an_encoder(printed):
    assert printed("--causal true")["encoder"] == "zipformer"
    assert printed("--causal false")["encoder"] == "conformer"
    assert "give --encoder zipformer" in run_main(train_main, ["--encoder-dim", 64])


def test_icefalls_data_flags_become_ours(printed):
    settings = printed("--bucketing-sampler 0 --input-strategy OnTheFlyFeatures")
    assert (settings["num-buckets"], settings["on-the-fly-feats"]) == (1, True)


def test_a_released_checkpoint_with_icefalls_data_flags_reads_as_a_new_one(tmp_path):
    old = {"bucketing_sampler": False, "num_buckets": 16, "input_strategy": "OnTheFlyFeatures"}
    state = {"format_version": 2, "settings": old | {"on_the_fly_feats": False}, "model": {}}
    torch.save(state, tmp_path / "old.pt")
    settings = load_checkpoint(tmp_path / "old.pt")["settings"]
    assert (settings["num_buckets"], settings["on_the_fly_feats"]) == (1, True)


def test_a_run_keeps_its_optimiser_and_a_new_one_takes_the_configs(work, printed, tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text(
        "base: tiny\nnum-encoder-layers: 1\nschedule: noam\nif optimizer is muon:\n  lr: 0.01\n"
    )

    def train(exp, steps, *flags):
        words = ["--work-dir", work, "--config", config, "--exp-dir", work / exp, *flags]
        return run_main(train_main, [*words, "--max-steps", steps, "--tensorboard", "false"])

    def optimizer():
        settings = list(read_records(work / "exp/history.jsonl"))[-1]["settings"]
        return settings["optimizer"], settings["lr"]

    assert train("straight", 2, "--optimizer", "adamw") == 0
    assert train("exp", 1, "--optimizer", "adamw") == 0
    assert printed(f"--config {config} --exp-dir {work}/exp") == printed(f"--config {config}")
    assert "--optimizer muon (was adamw)" in train("exp", 2, "--optimizer", "muon")
    assert train("exp", 2, "--if-changed", "restart") == 0
    assert optimizer() == ("adamw", 0.003) and same_weights(work / "exp", work / "straight")
    assert train("exp", 1, "--if-changed", "restart", "--nhead", 2) == 0
    assert optimizer() == ("muon", 0.01)
