"""Every model through the one trainer: two ranks, resume, decoding, flags and configs."""

import functools
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from helpers import (
    RECIPE,
    ROOT,
    cuts_by_epoch,
    decode_here,
    last_checkpoint,
    librispeech,
    run,
    same_weights,
    train_flags,
    train_here,
)
from nunatak.data.batching.batch import Example, collate
from nunatak.data.batching.plan import Shape
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.models.config import MODELS, EncoderConfig, ModelConfig
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.models.heads.config import LossConfig
from nunatak.recipe.find import load_build, load_datamodule
from nunatak.recipe.scripts import make_run, parse_train_flags
from nunatak.recipe.train import build_trainer
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.runtime.ranks.launch import launch
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from support.small_models import load_asr_task, make_asr_task

# The example in the manual, so that it is known to work.
USER_MODEL = (
    (ROOT / "docs/reference/models.md").read_text().split("```python\n")[-1].split("```")[0]
)
DEEP = ["--num-encoder-layers", 3]
NARROW = ["--rnn-dim", 12, "--rnn-stride", 3]
ZIPFORMER = ["--encoder", "zipformer", "--downsampling-factor", "1,2", "--encoder-dim", "12,16"]
ZIPFORMER += ["--encoder-unmasked-dim", 8, "--num-heads", 2, "--regularizer-steps", 4]
FLAGS = {
    "ctc": [],
    "inter_ctc": DEEP,
    "sc_ctc": [*DEEP, "--att-rate", 0.3],
    "hc_ctc": [*DEEP, "--cr-ctc", "true"],
    "deepspeech": [*NARROW, "--cr-ctc", "true"],
    "deepspeech2": [*NARROW, "--num-rnn-layers", 1, "--num-cnn-blocks", 1, "--cnn-channels", 2],
    "user": [],
    "fastconformer": ["--encoder", "fastconformer", "--subsampling-factor", 4],
    "zipformer": [*ZIPFORMER, "--optimizer", "scaled-adam", "--schedule", "eden", "--lr", 0.03],
    "causal": [*ZIPFORMER, "--optimizer", "muon", "--causal", "true", "--cr-ctc", "true"],
}
RESUMED_AT = 2


def model_flag(root, name):
    others = {"user": f"{root / 'model.py'}:Convolutional", "zipformer": "ctc", "causal": "sc_ctc"}
    return (others | {"fastconformer": "ctc"}).get(name, name)


def train_all_twice(root, group):
    """On each rank: an unbroken run, and one that goes on from a checkpoint in its first epoch."""
    module = librispeech()
    for name in FLAGS:
        whole, resumed = root / name / "whole", root / name / "resumed"
        for exp in (whole, resumed):
            flags = ["--model", model_flag(root, name), *FLAGS[name], "--exp-dir", exp]
            flags += ["--num-epochs", 1, "--save-every-n", RESUMED_AT, "--max-duration", 14]
            parsed = parse_train_flags(module, None, train_flags(root / "work", *flags))
            assert build_trainer(make_run(module, *parsed, group), load_build(RECIPE)).run() == 0
            if group.is_leader and exp == whole:
                resumed.mkdir()
                shutil.copy(whole / f"checkpoint-{RESUMED_AT}.pt", resumed)
            group.barrier()
    return 0


@pytest.fixture(scope="module")
def runs(build_once, prepared):
    """One pair of ranks trains all models, which saves a start-up for each."""

    def build(root):
        shutil.copytree(prepared, root / "work")
        (root / "model.py").write_text(USER_MODEL)
        run(sys.executable, __file__, root, env={"PYTHONPATH": ROOT / "tests"})

    return build_once("models", build)


def test_no_model_is_left_out():
    assert {*FLAGS} == {*MODELS, "user", "fastconformer", "zipformer", "causal"}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAGS)
def test_two_ranks_exact_resume_and_decoding_in_any_batch(runs, name, work, monkeypatch):
    whole, resumed = runs / name / "whole", runs / name / "resumed"
    ids = cuts_by_epoch(whole)[1]
    assert len(ids) == len(set(ids)) == 41
    assert read_records(whole / "cuts-rank-1.jsonl")[0]["ids"]
    assert read_records(resumed / "cuts-rank-0.jsonl")[0]["step"] == RESUMED_AT + 1
    assert same_weights(whole, resumed)
    state, earlier = last_checkpoint(whole), torch.load(whole / f"checkpoint-{RESUMED_AT}.pt")
    monkeypatch.setenv("NUNATAK_TRUST_MODEL", model_flag(runs, "user"))
    task = load_asr_task(state, whole)
    for key, parameter in task.model.named_parameters():
        assert torch.equal(parameter, earlier["model"][key]) != parameter.requires_grad, key
    assert task.tokenizer.is_characters == (name == "deepspeech")

    features, lengths = torch.randn(2, 100, 80), torch.tensor([37, 100])
    alone = task.model(features[:1, :37], lengths[:1]).log_probs[0]
    assert (task.model(features, lengths).log_probs[0, : len(alone)] - alone).abs().max() < 1e-4
    # Each of these needs more than the flags to be rebuilt.
    if name in ("hc_ctc", "deepspeech", "user", "causal"):
        assert decode_here(work, "--checkpoint", whole / "epoch-1.pt", "--num-workers", 0) == 0
        assert read_records(work / "exp/results.jsonl")[-1]["utterances"] == 9


@pytest.mark.slow
def test_a_checkpoint_never_chooses_the_code_that_runs(runs, tmp_path, monkeypatch):
    named, mark = tmp_path / "named.py", tmp_path / "ran"
    named.write_text(f"open({str(mark)!r}, 'w').close()\n{USER_MODEL}")
    state = last_checkpoint(runs / "user/whole")
    state["model_config"]["model"] = f"{named}:Convolutional"
    for value in ("", "1", f"{named}:Other"):
        monkeypatch.setenv("NUNATAK_TRUST_MODEL", value)
        with pytest.raises(UserError, match=f"set NUNATAK_TRUST_MODEL={named}:Convolutional"):
            load_asr_task(state, tmp_path)
    (tmp_path / "moved_model.py").write_text(USER_MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUNATAK_TRUST_MODEL", "moved_model:Convolutional")
    assert type(load_asr_task(state, tmp_path).model).__module__ == "moved_model"
    assert not mark.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Convolutional", "class Other", "no subclass of"),
        ("import torch", "import no_such_package", "model.py:1: ModuleNotFoundError"),
        ("divide_up(lengths, 4)", "divide_up(lengths, 3)", "they should be (2, 34,"),
        (".log_softmax(dim=-1)", "", "not normalised"),
    ],
)
def test_a_faulty_user_model_is_explained(work, old, new, message):
    assert old in USER_MODEL
    (work / "model.py").write_text(USER_MODEL.replace(old, new))
    assert message in train_here(work, "--model", model_flag(work, "user"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model transducer", "Use one of ctc, inter_ctc"),
        ("--model missing.py:Net", "missing.py: there is no such file"),
        ("--model missing.package:Net", "PYTHONPATH"),
        ("--num-heads 4", "Use --nhead, or give --encoder zipformer"),
        ("--encoder zipformer --nhead 4", "Use --num-heads, or give --encoder conformer"),
        ("--rnn-dim 8", "--rnn-dim does not apply to --model ctc"),
        ("--model deepspeech2 --att-rate 0.3", "--att-rate does not apply"),
        ("--model deepspeech --tokenizer 60", "trains on characters"),
        ("--model sc_ctc --num-encoder-layers 2 --inter-tokenizers char", "does not apply"),
        ("--model inter_ctc", "a Conformer of two layers or more"),
        ("--model sc_ctc --num-encoder-layers 3 --inter-layers 3", "stay below"),
        ("--model hc_ctc --num-encoder-layers 2 --inter-tokenizers char,40", "2 for 1 inner"),
        ("--cr-ctc true --enable-spec-aug false", "by masking"),
        ("--cr-loss-scale 0.1", "only with --cr-ctc true"),
        ("--tokenizer missing.json", "no such tokenizer file"),
        ("--encoder zipformer --encoder-dim 8,8", "has 2 values"),
        ("--encoder zipformer --attention-dim 8", "--attention-dim does not apply"),
        ("--encoder zipformer --chunk-size 16", "--chunk-size does not apply"),
        ("--encoder zipformer --model deepspeech", "has its own encoder"),
        ("--num-encoder-layers 2,2", "only a Zipformer takes"),
    ],
)
def test_flags_that_cannot_work_are_refused(work, flags, message):
    assert message in train_here(work, *flags.split())
    assert not list(work.glob("exp/*.pt"))


@pytest.mark.skipif(importlib.util.find_spec("k2") is not None, reason="k2 is installed")
def test_k2s_loss_without_k2_is_refused_at_start_up(tmp_path):
    assert "docs/decoding.md" in train_here(tmp_path, "--ctc-loss", "k2")


def test_named_tokenizers_travel_in_the_checkpoint(work, monkeypatch):
    monkeypatch.chdir(work)
    Path("own.txt").write_text("".join(f"{chr(97 + i)} {i}\n" for i in range(26)))
    flags = ["--model", "hc_ctc", "--num-encoder-layers", 4, "--max-steps", 1, "--tokenizer", 50]
    assert train_here(work, *flags, "--inter-tokenizers", "own.txt") == 0
    written = yaml.safe_load((work / "exp/config.yaml").read_text())
    assert written["inter-tokenizers"] == [str(work / "own.txt")]
    assert last_checkpoint(work / "exp")["identity"]["inter_layers"] == (2,)
    assert "the inner tokenizers (changed)" in train_here(work, *flags, "--inter-tokenizers", 30)
    Path("own.txt").unlink()
    task = load_asr_task(last_checkpoint(work / "exp"), work)
    assert [t.vocab_size for t in task.tokenizers] == [50, 3 + 26 + 1]


@pytest.mark.parametrize(
    ("flags", "optimizer", "rate"),
    [
        ("--config tiny", "muon", 0.008),
        ("--config tiny --encoder zipformer", "muon", 0.008),
        ("--config tiny --lr 0.001", "muon", 0.001),
        ("--config tiny --optimizer adamw", "adamw", 0.003),
        ("--config tiny --optimizer scaled-adam", "scaled-adam", 0.045),
        ("--config tiny --model deepspeech2", "adamw", 0.003),
        ("--config tiny --init-from start.pt", "adamw", 0.003),
        ("--config tiny --init-from start.pt --optimizer muon", "muon", 0.008),
        ("--config tiny-muon --init-from start.pt", "muon", 0.008),
        ("--config small", "muon", 0.0015),
    ],
)
def test_each_optimiser_gets_its_own_rate(
    trained, tmp_path, capsys, monkeypatch, flags, optimizer, rate
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained / "exp/best-valid-loss.pt", "start.pt")
    assert train_here(tmp_path, *flags.split(), "--print-config") == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert (printed["optimizer"], printed["lr"]) == (optimizer, rate)


CONFIGS = [
    recipe / "conf" / name
    for recipe in sorted(ROOT.glob("egs/*/ASR"))
    for name in sorted(
        {p.name for p in [*recipe.glob("conf/*.yaml"), *ROOT.glob("shared/conf/*.yaml")]}
        - {"whisper.yaml"}  # It would fetch 3 GB. test_whisper_runs.py gives it a small model.
    )
]


@functools.cache
def check_builds(config, loss, zipformer=None):
    options = vars(config) | (vars(zipformer) | {"encoder": "zipformer"} if zipformer else {})
    levels = len(config.inter_layers) or 2 if config.model == "hc_ctc" else 0
    tokenizers = [CharTokenizer.train(["A B"])] * (1 + levels)
    with torch.device("meta"):  # large models at no cost
        task = make_asr_task(tokenizers, loss=loss, **options)
    if sum(parameter.numel() for parameter in task.parameters()) < 2e6:
        task = make_asr_task(tokenizers, loss=loss, **options).eval()
        example = Example(torch.randn(30, 80).numpy(), tokens=[3], inter_tokens=[[3]] * levels)
        assert sum(task(collate([example], Shape(1, 30), 80, levels)).values()).isfinite()


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parts[-4]}-{path.stem}")
def test_every_config_builds(path, tmp_path):
    module = load_datamodule(path.parents[1])
    choices = [[]] + [["--model", name] for name in MODELS if path.stem == "tiny"]
    for choice in choices:
        flags = ["--work-dir", str(tmp_path), "--config", path.stem, *choice]
        settings, _ = parse_train_flags(module, None, flags)
        zipformer = settings[EncoderConfig].encoder == "zipformer" and settings[ZipformerConfig]
        check_builds(settings[ModelConfig], settings[LossConfig], zipformer)
        if choice[1:] in (["deepspeech"], ["deepspeech2"]):  # the default is sized for a GPU
            assert settings[ModelConfig].rnn_dim < ModelConfig().rnn_dim


@pytest.mark.parametrize(
    ("config", "parameters"),
    [("small", 22_118_279), ("medium", 64_250_603), ("large", 147_010_094)],
)
def test_the_zipformers_sizes_are_icefalls(tmp_path, config, parameters):
    flags = ["--work-dir", str(tmp_path), "--config", config, "--encoder", "zipformer"]
    settings, _ = parse_train_flags(librispeech(), None, flags)
    tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, *map(chr, range(0x4E00, 0x4E00 + 497))])
    with torch.device("meta"):
        task = make_asr_task([tokenizer], encoder="zipformer", **vars(settings[ZipformerConfig]))
    assert sum(parameter.numel() for parameter in task.parameters()) == parameters


if __name__ == "__main__":
    train = functools.partial(train_all_twice, Path(sys.argv[1]))
    sys.exit(launch(train, LaunchConfig(world_size=2, device="cpu")))
