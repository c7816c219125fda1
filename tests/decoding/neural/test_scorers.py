"""Scoring texts with a neural LM, against the LM called on one text at a time."""

import json
from pathlib import Path

import pytest
import torch

from nunatak.decoding.neural.huggingface import as_sentence
from nunatak.decoding.neural.loading import load_scorer
from nunatak.errors import UserError
from nunatak.text.tokenizer.characters import CharTokenizer
from support.neural_lms import save_gpt2, save_lm, sentence_score

CPU, UPPER = torch.device("cpu"), CharTokenizer.train(["I'M A CAB"])
TEXTS = ["A CAB", "", "I'M A CAB A CAB I'M A CAB A CAB A", "A CAB", "B"]


@pytest.mark.parametrize("lm_type", ["rnn", "transformer"])
@pytest.mark.parametrize("batch_tokens", [1, 20, 1000])
def test_a_checkpoint_on_other_tokens_scores_each_text_once(tmp_path, lm_type, batch_tokens):
    lm = save_lm(tmp_path / "lm.pt", CharTokenizer.train(["i'm a cab, too"]), lm_type)
    scorer = load_scorer(tmp_path / "lm.pt", UPPER, CPU)
    scorer._batch_tokens, shapes = batch_tokens, []
    scorer._lm.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    wanted = [sentence_score(lm, lm.tokenizer.encode(text.lower())) for text in TEXTS]
    assert scorer(TEXTS) == pytest.approx(wanted, abs=1e-3) == scorer(TEXTS)
    assert sum(rows for rows, _ in shapes) == len(set(TEXTS))
    assert all(rows == 1 or rows * width <= batch_tokens for rows, width in shapes)


@torch.no_grad()
def test_gpt2_scores_every_token_of_a_sentence_even_past_its_context(tmp_path):
    model, symbols = save_gpt2(tmp_path, context=16)

    def score(sentence):
        ids, total = [0, *map(symbols.index, sentence.replace(" ", "Ġ"))], 0
        for at in range(1, len(ids)):
            first = 0 if at < 16 else at // 8 * 8 - 8
            total += model(torch.tensor([ids[first:at]])).logits[0, -1].log_softmax(0)[ids[at]]
        return float(total)

    written = ["A cab.", ".", "I'm a cab a cab I'm a cab a cab a.", "A cab.", "B."]
    scores = load_scorer(tmp_path, UPPER, CPU)(TEXTS)
    assert scores == pytest.approx([*map(score, written)], abs=1e-3)
    cased = load_scorer(tmp_path, CharTokenizer.train(["a CAB"]), CPU)
    assert cased(["a CAB"]) == pytest.approx([score("a CAB.")], abs=1e-3)


@pytest.mark.parametrize(
    ("text", "written"),
    [("IS IT I", "Is it I."), ("why?", "Why?"), ("天气好", "天气好。"), ("ÉTÉ", "Été.")],
)
def test_sentence_case(text, written):
    assert as_sentence(text, recase=True) == written


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_a_config_cannot_bring_code(tmp_path):
    save_gpt2(tmp_path)
    wanted = load_scorer(tmp_path, UPPER, CPU)
    (tmp_path / "own.py").write_text("raise SystemExit('imported')")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Lm"}, attn_implementation="none")
    scorer = load_scorer(tmp_path, UPPER, CPU)
    assert scorer(TEXTS) == wanted(TEXTS) and scorer.source.hash != wanted.source.hash


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "is not read"),
        (lambda f: (f / "model.safetensors").write_text("cut"), "cannot be loaded"),
        (lambda f: [(f / name).unlink() for name in ("vocab.json", "merges.txt")], "tokenizer"),
        (lambda f: edit_config(f, n_layer=2), "lacks the weight"),
        (lambda f: edit_config(f, model_type="bert", architectures=["BertForMaskedLM"]), "causal"),
    ],
)
def test_an_unusable_folder_is_refused(tmp_path, damage, message):
    save_gpt2(tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        load_scorer(tmp_path, UPPER, CPU)


def test_a_model_that_cannot_be_fetched_or_found_or_used_is_named(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    save_lm(tmp_path / "zh.pt", CharTokenizer.train(["天气好"]))
    for path, message in {
        Path("owner/lm").absolute(): "owner/lm is no file here.*no route",
        tmp_path / "lm.pt": "lm.pt is no file",
        tmp_path / "zh.pt": "same language",
    }.items():
        with pytest.raises(UserError, match=message):
            load_scorer(path, UPPER, CPU)
