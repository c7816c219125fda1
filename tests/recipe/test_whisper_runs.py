"""Fine-tuning a whole Whisper, on a small random one."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import yaml

from helpers import (
    ROOT,
    decode_here,
    last_checkpoint,
    run,
    run_main,
    same_weights,
    train_command,
    train_here,
)
from nunatak.data.cuts import read_manifest, written_text
from nunatak.files import read_records
from nunatak.recipe.scripts import train_main
from nunatak.runtime.checkpoints.file import load_checkpoint
from support.whispers import save_whisper, talker

pytestmark = pytest.mark.usefixtures("private_cache")
CUSTOM = ROOT / "egs/custom/ASR"


@pytest.fixture
def start(tmp_path):
    return ["--init-from", talker(tmp_path / "model", max_tokens=128)]


def forget_after(exp, step):
    for path in exp.glob("*.pt"):
        if path.name != f"checkpoint-{step}.pt":
            path.unlink()


@pytest.mark.slow
def test_two_ranks_resume_to_the_same_bits(work, start):
    flags = [*start, "--world-size", 2, "--max-steps", 4, "--save-every-n", 2, "--keep-last-k", 2]
    command = train_command(work, *flags, "--max-duration", 6, "--dropout", 0.1)
    run(*command)
    unbroken = shutil.copytree(work / "exp", work / "unbroken")
    forget_after(work / "exp", 2)
    assert "checkpoint-2.pt" in run(*command)
    assert same_weights(work / "exp", unbroken)
    state = last_checkpoint(unbroken)
    assert state["tokenizer"]["languages"] == ["en"] and state["model"]["encoder.trained_frames"]


@pytest.mark.slow
def test_the_result_is_scored_by_a_rule_that_it_names(work, start):
    assert train_here(work, *start, "--max-steps", 2) == 0
    assert read_records(work / "exp/metrics.jsonl")[0]["step"] == 0
    flags = ["--test-sets", "test-clean", "--num-workers", 0, "--iter", 2]
    for method in ("whisper-greedy-search", "whisper-beam-search"):
        assert decode_here(work, *flags, "--method", method) == 0
    rules = [result["text_rule"] for result in read_records(work / "exp/results.jsonl")]
    assert rules == ["no case or punctuation, numbers spelled out in en"] * 2


@pytest.mark.slow
def test_a_run_on_the_encoder_alone_resumes_without_its_flag(work, start):
    flags = [*start, "--max-steps", 4, "--save-every-n", 2, "--keep-last-k", 2]
    assert train_here(work, *flags, "--init-modules", "encoder") == 0
    unbroken = shutil.copytree(work / "exp", work / "unbroken")
    forget_after(work / "exp", 2)
    assert train_here(work, *flags) == 0
    assert same_weights(work / "exp", unbroken)
    assert last_checkpoint(unbroken)["encoder"]["name"] == "whisper"


def own_corpus(folder, texts, seconds=None):
    """A work folder of the custom recipe, whose last two clips of noise are dev and test."""
    folder.mkdir()
    rows, splits = [], ["train"] * (len(texts) - 2) + ["dev", "test"]
    for number, (text, split) in enumerate(zip(texts, splits, strict=True)):
        size = 16000 * (seconds or {}).get(number, 2)
        noise = np.random.default_rng([number, *folder.name.encode()]).normal(0, 0.1, size)
        soundfile.write(path := folder / f"{folder.name}{number}.wav", noise, 16000)
        rows.append(json.dumps({"audio_filepath": str(path), "text": text, "split": split}))
    (folder / "list.jsonl").write_text("\n".join(rows))
    flags = ["--corpus-dir", folder / "list.jsonl", "--work-dir", folder / "work"]
    run(CUSTOM / "prepare.sh", *flags, "--stop-stage", 1)
    return folder / "work"


@pytest.mark.slow
def test_labels_keep_their_case_and_each_corpus_its_language(work, tmp_path, start):
    own = own_corpus(tmp_path / "de", ["Ja, 3 Äpfel!"] * 8)
    [manifest] = own.glob("data/fbank/*cuts_train.jsonl.gz")
    assert {written_text(cut) for cut in read_manifest(manifest)} == {"Ja, 3 Äpfel!"}
    flags = [*start, "--language", "de", "--mix", f"{work}:0.5", "--max-steps", 2]
    assert train_here(own, *flags, recipe=CUSTOM) == 0
    assert load_checkpoint(own / "exp/checkpoint-2.pt")["tokenizer"]["languages"] == ["de", "en"]


@pytest.mark.slow
def test_long_clips_and_long_labels_stop_the_run_or_are_listed(tmp_path, start):
    own = own_corpus(tmp_path / "a", ["yes", "many words " * 20, *["no"] * 8], {0: 31})
    flags = [*start, "--max-steps", 1, "--max-duration", 40]
    message = train_here(own, *flags, recipe=CUSTOM)
    assert "2 are over the model's limit of 30 s and" in message and "nunatak align" in message
    assert train_here(own, *flags, "--max-left-out-share", 0.9, recipe=CUSTOM) == 0
    assert (own / "exp/left-out.tsv").read_text().count("over the model's limit") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--language", "klingon"], "does not know"),
        (["--use-transducer", "true"], "--init-modules encoder"),
        (["--tokenizer", "char"], "--init-modules encoder"),
        (["--init-modules", "encoder", "--language", "en"], "Leave it out"),
    ],
)
def test_flags_that_do_not_fit_are_refused(work, start, flags, message):
    assert message in train_here(work, *start, *flags)


@pytest.mark.parametrize("recipe", ["aishell", "librispeech"])
def test_the_config_for_large_sizes_keeps_icefalls_settings(recipe, tmp_path, capsys):
    flags = ["--work-dir", tmp_path, "--config", "whisper", "--print-config"]
    flags += ["--init-from", save_whisper(tmp_path / "model")]
    assert run_main(train_main, flags, ROOT / f"egs/{recipe}/ASR") == 0
    wanted = {"optimizer": "adamw", "lr": 1e-5, "label-smoothing": 0.1, "max-duration": 200}
    assert wanted.items() <= yaml.safe_load(capsys.readouterr().out).items()
