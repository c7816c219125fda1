"""The flags of the Zipformer commands in icefall's LibriSpeech and AISHELL results."""

import os
import re
import runpy
import sys

import pytest
import yaml
from lhotse import CutSet, load_manifest_lazy

from helpers import (
    RECIPE,
    ROOT,
    WORDS,
    last_checkpoint,
    refused,
    run,
    run_main,
    train_here,
)
from nunatak.files import read_records
from nunatak.recipe.scripts import decode_main, train_main
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.loading import load_tokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer

AISHELL = ROOT / "egs/aishell/ASR"
COMMON = "--world-size 2 --num-epochs 50 --start-epoch 1 --use-fp16 1 --master-port 12345"
CTC = "--use-ctc 1 --use-transducer 0"
CR_CTC = f"{CTC} --use-cr-ctc 1 --enable-spec-aug 0"
SMALL = (
    "--num-encoder-layers 1,1,1,1,1,1 --feedforward-dim 16,16,16,16,16,16 --encoder-dim "
    "8,8,16,16,8,8 --encoder-unmasked-dim 8,8,8,8,8,8 --attention-decoder-dim 16 "
    "--attention-decoder-attention-dim 16 --attention-decoder-feedforward-dim 16 "
    "--attention-decoder-num-layers 1"
)


def command(recipe, script, work, flags):
    return [sys.executable, recipe / "zipformer" / script, "--work-dir", work, *flags.split()]


@pytest.mark.parametrize(
    ("recipe", "flags", "wanted"),
    [
        (
            RECIPE,
            f"{CR_CTC} --use-attention-decoder 0 --base-lr 0.04 --cr-loss-scale 0.2 "
            "--time-mask-ratio 2.5 --full-libri 1 --max-duration 850",
            {"lr": 0.04, "cr-loss-scale": 0.2, "cr-warmup-steps": 2000, "att-rate": 0},
        ),
        (
            RECIPE,
            f"{CR_CTC} --use-attention-decoder 1 --ctc-loss-scale 0.1 --cr-loss-scale 0.02 "
            "--attention-decoder-loss-scale 0.9",
            {"lr": 0.045, "cr-loss-scale": 0.2, "att-rate": 0.9, "enable-spec-aug": True},
        ),
        (
            RECIPE,
            "--causal 1 --prune-range 4 --lm-scale 0.2 --am-scale 0.1 --simple-loss-scale 0.4",
            {"use-transducer": True, "use-ctc": False, "lm-only-scale": 0.2, "am-only-scale": 0.1}
            | {"prune-range": 4, "simple-loss-scale": 0.4, "join-seconds": 0},
        ),
        (
            RECIPE,
            "--use-cr-ctc 1 --use-ctc 1 --use-transducer 1 --use-attention-decoder 0 "
            "--ctc-loss-scale 0.1 --enable-spec-aug 0 --cr-loss-scale 0.02",
            {"use-transducer": True, "ctc-loss-scale": 0.1, "cr-loss-scale": 0.2},
        ),
        (
            AISHELL,
            f"{CR_CTC} --context-size 1 --enable-musan 0 --enable-musan 0 --base-lr 0.045 "
            "--lr-batches 7500 --lr-epochs 18 --spec-aug-time-warp-factor 20",
            {"lr-epochs": 18, "warmup-start": 0.5, "passes-per-epoch": 3, "cr-ctc": True},
        ),
    ],
)
def test_training_flags_mean_what_they_do_there(tmp_path, recipe, flags, wanted):
    output = run(*command(recipe, "train.py", tmp_path, f"{COMMON} {flags} --print-config"))
    printed = yaml.safe_load(output.split("transducer.\n")[-1])
    wanted |= {"encoder": "zipformer", "optimizer": "scaled-adam", "schedule": "eden"}
    assert {name: printed[name] for name in wanted} == wanted


@pytest.fixture
def here(monkeypatch, work):
    """here(script, flags) runs a script of zipformer/ in this process, and returns its status."""

    def execv(_python, words):
        main = train_main if words[1].endswith("train.py") else decode_main
        sys.exit(run_main(main, words[2:]))

    def call(script, flags):
        monkeypatch.setattr(sys, "argv", [script, "--work-dir", str(work), *flags.split()])
        with pytest.raises(SystemExit) as end:
            runpy.run_path(str(RECIPE / "zipformer" / script), run_name="__main__")
        return end.value.code

    monkeypatch.setattr(os, "execv", execv)
    monkeypatch.chdir(work)
    return call


PLAIN_BEAM = {"lm-scale": 0, "length-bonus": 0, "blank-penalty": 0, "length-norm": True}


@pytest.mark.parametrize(
    ("script", "flags", "wanted"),
    [
        (
            "train.py",
            "--causal 1",
            {"enable-musan": True, "balancers": True, "piece-model": "unigram", "precision": "fp32"}
            | {"tail-frames": 15, "train-on-tail": False, "spec-aug-style": "lhotse"},
        ),
        ("train.py", "--use-ctc 1 --use-fp16 1", {"ctc-dropout": 0.1, "precision": "auto"}),
        ("decode.py", "", {"epoch": 30, "avg": 15, "use-averaged-model": True, "blank-penalty": 0}),
        ("decode.py", "--epoch 40 --blank-penalty 2", {"avg": 15, "blank-penalty": 2}),
        ("decode.py", "--checkpoint a.pt", {"epoch": None, "avg": 1}),
        ("decode.py", "--decoding-method modified_beam_search --lm-dir lm", PLAIN_BEAM),
        ("decode.py", "--method=modified_beam_search", PLAIN_BEAM),
        (
            "decode.py",
            "--decoding-method modified_beam_search --lm a.arpa",
            {"lm-scale": None, "length-norm": None, "blank-penalty": 0},
        ),
        ("ctc_decode.py", "--decoding-method nbest", {"lm-scale": 0.6, "nbest-scale": 1}),
        ("ctc_decode.py", "--decoding-method 1best --hlg-scale 0.4", {"lm-scale": 0.4}),
    ],
)
def test_defaults_are_icefalls(here, capsys, script, flags, wanted):
    assert here(script, f"{flags} --print-config") == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert {name: printed[name] for name in wanted} == wanted


def test_training_stops_without_icefalls_noise_or_pieces(here, work):
    flags = f"{SMALL.partition(' --attention')[0]} --subsampling-channels 4"
    assert re.search("musan_cuts.jsonl.gz is missing.*--enable-musan 0", here("train.py", flags))
    lang_dir = work / "data/lang_bpe_80"
    assert load_tokenizer(lang_dir).piece_model == "unigram"
    SentencePieceTokenizer.train(WORDS, 40).save(lang_dir)
    assert "has bpe pieces" in here("train.py", f"{flags} --enable-musan 0")
    assert not (work / "zipformer/exp/config.yaml").exists()


@pytest.mark.parametrize(
    ("stored_speeds", "passes", "epochs"), [(1, 1, 1.5), (1, 3, 0.5), (3, 1, 0.5)]
)
def test_eden_counts_passes_over_the_audio(work, stored_speeds, passes, epochs):
    path = work / "data/fbank/librispeech_cuts_train-clean-5.jsonl.gz"
    cuts = list(load_manifest_lazy(path))[:4]
    endings = ["", "_sp0.9", "_sp1.1"][:stored_speeds]
    CutSet(cut.with_id(cut.id + ending) for cut in cuts for ending in endings).to_file(path)
    flags = ["--schedule", "eden", "--lr-passes", 1.5, "--lr", 1e-3, "--warmup-steps", 1]
    flags += ["--passes-per-epoch", passes, "--num-epochs", 2, "--log-interval", 1]
    assert train_here(work, *flags) == 0
    rates = [each["lr"] for each in read_records(work / "exp/metrics.jsonl") if "lr" in each]
    assert rates[-1] == pytest.approx(1e-3 * (1 + epochs**-2) ** -0.25, rel=1e-3)


def test_tokens_that_cannot_write_the_text_are_refused(work):
    CharTokenizer.train(word.replace("E", "") for word in WORDS).save(work / "other")
    assert "lacks characters such as E." in train_here(work, "--lang-dir", work / "other")


def test_all_that_cannot_work_is_refused_at_once(tmp_path):
    flags = "--inf-check 1 --use-fp16 1 --use-bf16 1"
    output = refused(*command(RECIPE, "train.py", tmp_path, flags))
    for named in ("--inf-check", "--use-bf16"):
        assert named in output
    flags = "--decoding-method fast_beam_search --max-states 8"
    output = refused(*command(RECIPE, "decode.py", tmp_path, flags))
    assert "The nearest is modified_beam_search" in output and "--max-states" in output


@pytest.mark.slow
def test_a_run_trains_and_decodes_with_its_sizes_repeated(work):
    heads = f"{CTC} --use-cr-ctc 1 --use-attention-decoder 1 {SMALL} --max-duration 60"
    heads += f" --bpe-model {work}/data/lang_bpe_80/bpe.model --num-workers 0"
    training = "--num-epochs 2 --average-period 1 --enable-spec-aug 0 --use-fp16 1"
    training += " --subsampling-channels 4 --num-buckets 2 --tensorboard 0 --enable-musan 0"
    run(*command(RECIPE, "train.py", work, f"{heads} {training}"), cwd=work)
    assert last_checkpoint(work / "zipformer/exp")["epochs_done"] == 2

    decoding = f"{heads} --epoch 2 --avg 1 --causal 0 --num-paths 3 --test-sets test-clean"
    for method in ("ctc-greedy-search", "attention-decoder-rescoring-no-ngram"):
        run(
            *command(RECIPE, "ctc_decode.py", work, f"{decoding} --decoding-method {method}"),
            cwd=work,
        )
    results = read_records(work / "zipformer/exp/results.jsonl")
    assert [result["method"] for result in results] == ["ctc-decoding", "attention-decoder"]

    others = "--epoch 2 --avg 1 --num-heads 2 --causal 1"
    output = refused(*command(RECIPE, "ctc_decode.py", work, others), cwd=work)
    assert "--num-heads is 2" in output and "--causal is true" in output
