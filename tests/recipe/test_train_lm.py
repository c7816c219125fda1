"""`nunatak train-lm`, and the import of icefall's RNN-LM."""

import gzip
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from helpers import NUNATAK, cuts_by_epoch, decode_here, run, same_weights, train_here
from nunatak.cli import import_icefall
from nunatak.cli import train_lm as command
from nunatak.data.batching.plan import FILLER_BATCH, Shape
from nunatak.data.cuts import cut_text, read_manifest
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.tasks.lm.held_out import HeldOutText
from nunatak.tasks.lm.task import LmTask
from nunatak.tasks.lm.token_files import TokenFiles
from nunatak.text.tokenizer.loading import load_tokenizer
from support.lm_training import SMALL, train_lm, write_text


def transcripts(work, part):
    return list(map(cut_text, read_manifest(work / f"data/fbank/librispeech_cuts_{part}.jsonl.gz")))


def stored_sentences(work):
    (folder,) = work.glob("data/fbank/.index/lm-*/train")
    files, tokenizer, found = TokenFiles(folder), load_tokenizer(WorkDir(work).lang_dir()), []
    for width, rows in files.rows.items():
        batch = files[FILLER_BATCH._replace(shape=Shape(rows, width), items=np.arange(rows))]
        found += [row[:n].tolist() for row, n in zip(batch.tokens, batch.lengths, strict=True)]
    return Counter(map(tokenizer.decode, found))


def score(lm, tokens):
    return lm(torch.tensor([tokens]), torch.tensor([len(tokens)])).item()


@pytest.mark.parametrize("kind", ["rnn", "transformer"])
def test_it_trains_reports_loads_and_resumes_exactly(work, kind):
    flags = ["--lm-text", write_text(work / "text.txt"), "--lm-type", kind, "--num-layers", 2]
    flags += [
        "--save-every-n",
        2,
        "--keep-last-k",
        99,
        "--average-period",
        0,
        "--valid-interval",
        2,
    ]
    exp, again = work / "exp-lm", work / "again"
    assert train_lm(work, *flags) == 0
    assert not (work / "exp").exists() and "perplexity" in (exp / "report.html").read_text()
    lm = LmTask.from_checkpoint(exp / "best-valid-error.pt").model
    dev = lm.tokenizer.encode_many(transcripts(work, "dev-clean-2"))
    loss = -sum(score(lm, tokens) for tokens in dev) / sum(len(tokens) + 1 for tokens in dev)
    records = [r for r in read_records(exp / "metrics.jsonl") if "valid_loss" in r]
    logged = [record["valid_perplexity"] for record in records]
    assert logged[0] > min(logged) == pytest.approx(math.exp(loss), rel=1e-4)

    again.mkdir()
    shutil.copy(exp / "checkpoint-2.pt", again)  # within the first epoch
    assert train_lm(work, *flags, "--exp-dir", again) == 0 and same_weights(exp, again)
    write_text(work / "text.txt", lines=140)
    with pytest.raises(UserError, match="the training text"):
        train_lm(work, *flags)


def test_an_epoch_has_each_sentence_once_though_the_batch_size_changes(work):
    flags = ["--lm-text", write_text(work / "text.txt", 600), "--log-cut-ids", "true"]
    assert train_lm(work, *flags, "--save-every-n", 3, "--keep-last-k", 99) == 0
    exp = work / "exp-lm"
    for path in set(exp.glob("*.pt")) - {exp / "checkpoint-3.pt"}:
        path.unlink()
    assert train_lm(work, *flags, "--max-tokens", 700, "--accum-grad", 2) == 0
    first, second = cuts_by_epoch(exp).values()
    assert len(set(first)) == len(first) == 600 and sorted(first) == sorted(second) != first


@pytest.mark.slow
def test_two_ranks_match_one_rank_that_accumulates(work):
    flags = ["--lm-text", write_text(work / "text.txt"), "--warmup-steps", 2]
    small = [word for pair in SMALL.items() for word in pair]
    run(*NUNATAK, "train-lm", *flags, *small, "--world-size", 2, cwd=work)
    assert train_lm(work, *flags, "--accum-grad", 2, "--exp-dir", work / "one") == 0
    two, one = (read_records(work / name / "metrics.jsonl")[-1] for name in ("exp-lm", "one"))
    assert (two["step"], two["valid_sentences"]) == (one["step"], 7)
    assert two["valid_loss"] == pytest.approx(one["valid_loss"], rel=1e-3)


def test_text_as_people_save_it_loses_only_held_out_and_unwritable_lines(work):
    held_out = transcripts(work, "dev-clean-2") + transcripts(work, "test-clean")
    lines = [f"“{', '.join(each.title().split())}!”" for each in held_out]
    lines += ["<s> Sugar, sugar—sugar. </s>", "", "Sugar 日本", " ".join(["open"] * 600), "* * *"]
    text = work / "text.gz"
    text.write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    assert train_lm(work, "--lm-text", text, "--num-epochs", 1) == 0
    stored = stored_sentences(work)
    assert stored.pop("SUGAR SUGAR SUGAR") == 1
    assert "".join(stored.elements()).replace(" ", "").count("O") == 600 and stored.total() > 1
    log = (work / "exp-lm/log/log-train-rank-0.txt").read_text()
    assert "Left out of 19 lines: 16 as dev or test sentences, and 1 for characters" in log


@pytest.mark.parametrize(
    ("line", "is_held_out"),
    [
        ("Don’t be half-hearted!", True),
        ("ＤＯＮＴ BE HALFHEARTED", True),
        ("He said: two, three, four, five, six, seven, eight, nine... and left.", True),
        ("two three four five six seven eight", False),
        ("don't be", False),
        ("今天，天气 很好。", True),
    ],
)
def test_held_out_sentences_are_known_in_any_case_and_punctuation(line, is_held_out):
    english = ["DON'T BE HALF HEARTED", "ONE TWO THREE FOUR FIVE SIX SEVEN EIGHT NINE"]
    assert (line in HeldOutText([*english, "今天天气很好"])) == is_held_out


def test_bad_text_and_idle_flags_are_refused(work):
    text = work / "text.txt"
    for content, message in (
        (b"\n...\n", "there are no words"),
        ("日本\n語\nOPEN".encode(), "2 of the 3 lines have characters that the tokens lack"),
        (transcripts(work, "test-clean")[0].encode(), "also a dev or test sentence"),
        (b"OPEN\ncaf\xe9", "text.txt:2: this is not UTF-8"),
    ):
        text.write_bytes(content)
        with pytest.raises(UserError, match=message):
            train_lm(work, "--lm-text", text)
    with pytest.raises(UserError, match=r"missing\.txt: cannot be read"):
        train_lm(work, "--lm-text", work / "missing.txt")
    with pytest.raises(UserError, match=r"--nhead .* --lm-type rnn"):
        train_lm(work, "--nhead", 2)
    with pytest.raises(UserError, match="no prepared work folder"):
        train_lm(work / "data")


def test_an_lm_and_a_recogniser_refuse_each_others_files(work):
    assert train_here(work, "--max-steps", 1) == 0
    asr, lm = work / "exp/checkpoint-1.pt", work / "exp-lm/best-valid-error.pt"
    with pytest.raises(UserError, match="--exp-dir"):
        train_lm(work, "--exp-dir", work / "exp")
    shutil.rmtree(WorkDir(work).lang_dir())
    assert train_lm(work, "--tokens-from", asr) == 0
    assert "is no ASR model" in decode_here(work, "--checkpoint", lm, "--method", "ctc-decoding")
    assert "no speech recogniser" in train_here(
        work, "--init-from", lm, "--exp-dir", work / "tuned"
    )
    with pytest.raises(UserError, match="is no language model"):
        LmTask.from_checkpoint(asr)


def test_help_has_the_values_in_force(capsys):
    with pytest.raises(SystemExit):
        command.main(["--config", "large", "--lm-type", "transformer", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "Number of layers. (default: 16)" in text and "--embedding-dim" not in text


@pytest.mark.parametrize("embedding_dim", [8, 12])
def test_icefalls_rnn_lm_imports_with_its_scores(prepared, tmp_path, embedding_dim):
    lang_dir = WorkDir(prepared).lang_dir()
    theirs, size = nn.Module(), load_tokenizer(lang_dir).vocab_size
    theirs.input_embedding = nn.Embedding(size, embedding_dim)
    theirs.rnn, theirs.output_linear = nn.LSTM(embedding_dim, 12, 3), nn.Linear(12, size)
    if embedding_dim == 12:
        theirs.output_linear.weight = theirs.input_embedding.weight
    source, output = tmp_path / "epoch-0.pt", tmp_path / "lm.pt"
    torch.save({"model": theirs.state_dict()}, source)
    import_icefall.main([str(source), "--lang-dir", str(lang_dir), "--output", str(output)])
    path = torch.tensor([1, 5, 9, 7, 1])
    logits = theirs.output_linear(theirs.rnn(theirs.input_embedding(path[:-1]))[0])
    wanted = -nn.functional.cross_entropy(logits, path[1:], reduction="sum").item()
    assert score(LmTask.from_checkpoint(output).model, [5, 9, 7]) == pytest.approx(wanted)
