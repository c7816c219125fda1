"""The losses of the CTC task, against their definitions."""

import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nunatak.data.batching.batch import Example, collate
from nunatak.data.batching.plan import Shape
from nunatak.data.index import TokenCounts
from nunatak.models.config import MODELS
from nunatak.models.heads.config import LossConfig
from nunatak.runtime.checkpoints.file import deserialize, serialize
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.pieces import SentencePieceTokenizer
from support.small_models import load_asr_task, make_asr_task

BINS = 20
TEXTS = ["ONE THREE", "THREE", "ONE ONE TWO"]
CHARACTERS, WORDS = CharTokenizer.train(TEXTS), SentencePieceTokenizer.train(TEXTS, 40)
SIZES = {"attention_dim": 16, "nhead": 2, "feedforward_dim": 16, "num_encoder_layers": 3}
SIZES |= {"subsampling_channels": 3, "rnn_dim": 12, "cnn_channels": 3, "num_decoder_layers": 1}


def make_task(model="ctc", att_rate=0.0, **loss):
    torch.manual_seed(0)
    inner = [CHARACTERS, SentencePieceTokenizer.train(TEXTS, 14)] if model == "hc_ctc" else []
    options = SIZES | {"model": model, "dropout": 0.0, "att_rate": att_rate}
    return make_asr_task([WORDS, *inner], BINS, LossConfig(**loss), **options)


def make_batch(task, cuts=(("ONE THREE", 60), ("ONE ONE TWO", 47)), fillers=0):
    rng = np.random.default_rng(0)
    examples = [
        Example(
            features=rng.standard_normal((frames, BINS), np.float32),
            id=text,
            text=text,
            tokens=task.tokenizer.encode(text),
            inter_tokens=[inner.encode(text) for inner in task.tokenizers[1:]],
        )
        for text, frames in cuts
    ]
    batch = collate(examples, Shape(len(cuts) + fillers, 60), BINS, len(task.tokenizers[1:]))
    return replace(batch, second_view=batch.features.flip(2) if task.loss_config.cr_ctc else None)


def torch_ctc(log_probs, lengths, targets):
    flat, sizes = torch.tensor([t for row in targets for t in row]), [*map(len, targets)]
    return F.ctc_loss(log_probs.transpose(0, 1), flat, lengths.tolist(), sizes, reduction="sum")


@pytest.mark.parametrize("model", MODELS)
def test_three_equal_tokens_need_five_output_frames(model):
    task = make_task(model)
    assert len(set(WORDS.encode("ONE ONE ONE"))) == 1
    (needed,) = task.min_frames(TokenCounts(*np.array([[3], [2], [0]])))
    assert [task.model.output_lengths(n) for n in (needed - 1, needed)] == [4, 5]
    assert task(make_batch(task, [("ONE ONE ONE", needed)]))["ctc"].isfinite()
    too_short = make_batch(task, [("ONE ONE ONE", needed - 1)])
    assert task(too_short)["ctc"].isinf()  # training leaves such cuts out, so this would be a fault
    assert task.eval().evaluate(too_short).sums["ctc"] == 0


@pytest.mark.parametrize("cr_ctc", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_fillers_add_nothing_and_reach_every_parameter(model, cr_ctc):
    task = make_task(model, att_rate=0.3, cr_ctc=cr_ctc)
    plain, filled = (task(make_batch(task, fillers=n)) for n in (0, 2))
    assert plain.keys() == task.loss_weights.keys()
    torch.testing.assert_close(filled, plain, atol=1e-4, rtol=1e-5)
    only_fillers = make_batch(task, (), fillers=1)
    sum(task(only_fillers).values()).backward()
    assert not any(task.counts(only_fillers).values())
    for name, parameter in task.named_parameters():
        assert parameter.grad is not None and not parameter.grad.any(), name


@pytest.mark.parametrize("model", ["inter_ctc", "sc_ctc", "hc_ctc"])
def test_the_inner_loss_is_the_mean_over_layers_of_each_ones_own_tokens(model):
    task = make_task(model, att_rate=0.5)
    batch = make_batch(task)
    inner = task.model.predict(batch.features, batch.feature_lengths).inner_logits
    lengths = task.model.output_lengths(batch.feature_lengths)
    tokenizers = task.tokenizers[1:] or [WORDS] * len(inner)
    levels = [
        torch_ctc(logits.log_softmax(dim=-1), lengths, tokenizer.encode_many(batch.texts))
        for logits, tokenizer in zip(inner, tokenizers, strict=True)
    ]
    torch.testing.assert_close(task(batch)["inter"], sum(levels) / len(levels))
    share = task.model.inter_weight
    assert task.loss_weights == {"ctc": (1 - share) / 2, "inter": share / 2, "att": 0.5}


def test_a_cut_too_short_for_the_finer_tokens_stays_finite():
    task = make_task("hc_ctc")
    losses = task(make_batch(task, [("THREE", 4)]))
    sum(losses.values()).backward()
    assert losses["inter"] == 0 < losses["ctc"]
    assert all(parameter.grad.isfinite().all() for parameter in task.parameters())


def test_cr_ctc_is_the_mean_of_two_ctc_losses_and_of_two_divergences_from_fixed_targets():
    task = make_task(cr_ctc=True)
    batch = make_batch(task)
    views = [task.model(x, batch.feature_lengths) for x in (batch.features, batch.second_view)]
    lengths = task.model.output_lengths(batch.feature_lengths)
    ctc = sum(torch_ctc(view.log_probs, lengths, WORDS.encode_many(batch.texts)) for view in views)
    a, b = (view.log_probs[view.mask] for view in views)
    cr = sum((p.detach().exp() * (p.detach() - q)).sum() for p, q in ((a, b), (b, a))) / 2
    losses = task(batch)
    torch.testing.assert_close(losses, {"ctc": ctc / 2, "cr": cr})
    ours, wanted = (torch.autograd.grad(x, task.model.output.weight) for x in (losses["cr"], cr))
    torch.testing.assert_close(ours, wanted)
    assert task.loss_weights == {"ctc": 1, "cr": 0.2} and cr > 0
    assert task.eval().evaluate(replace(batch, second_view=None)).sums["cr"] == 0


@pytest.mark.parametrize("model", MODELS)
def test_a_checkpoint_rebuilds_the_task(model):
    task, path = make_task(model).eval(), Path("epoch-1.pt")
    state = deserialize(serialize(task.description() | {"model": task.model.state_dict()}), path)
    batch = make_batch(task)
    assert load_asr_task(state, path).evaluate(batch) == task.evaluate(batch)


def test_the_k2_option_sends_every_ctc_loss_to_k2ops(monkeypatch):
    """k2 has no build for this torch, so torch's loss stands in. test_k2_loss.py compares them."""
    calls = []

    def ctc_loss(log_probs, lengths, targets, sizes):
        calls.append(log_probs.size(2))
        return F.ctc_loss(log_probs.transpose(0, 1), targets, lengths, sizes, reduction="none")

    monkeypatch.setitem(sys.modules, "nunatak.k2ops.loss", types.SimpleNamespace(ctc_loss=ctc_loss))
    with_k2, with_torch = make_task("hc_ctc", ctc_loss="k2"), make_task("hc_ctc")
    batch = make_batch(with_k2, [("ONE THREE", 60), ("THREE", 4)])
    assert with_k2(batch) == with_torch(batch)
    assert calls == [tokenizer.vocab_size for tokenizer in with_k2.tokenizers]
