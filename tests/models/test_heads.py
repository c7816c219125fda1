"""Heads without CTC, and vocabularies whose special ids are not ours."""

from pathlib import Path

import numpy as np
import pytest
import torch

from nunatak.audio.fbank import FeatureConfig
from nunatak.data.batching.batch import Example, collate
from nunatak.data.batching.plan import Shape
from nunatak.errors import UserError
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.conformer import Conformer
from nunatak.models.heads.attention import AttentionHead
from nunatak.models.heads.base import Head
from nunatak.models.heads.config import LossConfig
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.asr.transfer import transfer_weights
from nunatak.text.tokenizer import NO_TOKEN
from nunatak.text.tokenizer.characters import CharTokenizer
from support.fast_paths import SMALL
from support.small_models import TRANSDUCER, load_asr_task, make_asr_task

TEXTS = ["AB BA", "BB", "A AB A"]
USUAL = CharTokenizer.train(TEXTS)
SHUFFLED = CharTokenizer(["A", "<unk>", "B", "▁", "<sos/eos>", "<blk>"])


class Bracketed(CharTokenizer):
    sos_symbol, eos_symbol, control_symbols = "<s>", "</s>", ("<en>",)


NO_BLANK = Bracketed(["A", "B", "▁", "</s>", "<en>", "<s>"])


def make_batch(tokenizer, rows=slice(None)):
    rng = np.random.default_rng(0)
    examples = [
        Example(
            rng.standard_normal((frames, 80), np.float32), text, text, 1, tokenizer.encode(text)
        )
        for text, frames in zip(TEXTS, (50, 21, 60), strict=True)
    ][rows]
    return collate(examples, Shape(len(examples), max(len(e.features) for e in examples)), 80)


def test_a_tokenizer_finds_its_special_ids_and_keeps_them_out_of_the_text():
    assert (SHUFFLED.blank_id, SHUFFLED.sos_id, SHUFFLED.unk_id) == (5, 4, 1)
    assert SHUFFLED.decode([4, *SHUFFLED.encode("AB C"), 5]) == "AB ⁇"
    assert (NO_BLANK.blank_id, NO_BLANK.sos_id, NO_BLANK.eos_id) == (NO_TOKEN, 5, 3)
    assert NO_BLANK.text_ids == [0, 1, 2] and NO_BLANK.decode([5, 4, 0, 2, 1, 3]) == "A B"


def test_every_head_gives_the_same_losses_and_text_wherever_the_special_ids_are():
    options = SMALL | TRANSDUCER | {"model": "sc_ctc", "att_rate": 0.3}
    torch.manual_seed(0)
    tasks = [
        make_asr_task([t], loss=LossConfig(join_seconds=2), **options) for t in (USUAL, SHUFFLED)
    ]
    for parameter in tasks[0].parameters():  # Without the blank's initial bias, searches emit.
        torch.nn.init.normal_(parameter, std=0.3)
    tasks[0].model.decoder.output.bias.data[USUAL.eos_id] = -3
    tasks[0].model.output.bias.data[USUAL.blank_id] = -1
    transfer_weights(*tasks)
    losses, texts = [], []
    for task in tasks:
        batch = make_batch(task.tokenizer)
        torch.manual_seed(0)
        losses.append(task(batch))
        predicted = task.eval().model.predict(batch.features, batch.feature_lengths)
        lengths = task.model.output_lengths(batch.feature_lengths)
        found = (head.greedy_search(predicted, lengths) for head in task.model.heads.values())
        texts.append([[task.tokenizer.symbols[i] for i in ids] for rows in found for ids in rows])
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-3)
    assert list(losses[0]) == ["simple", "pruned", "ctc", "inter", "att"]
    assert texts[0] == texts[1] and all(any(texts[0][i : i + 3]) for i in (0, 3, 6))
    stored = tasks[1].description() | {"model": tasks[1].model.state_dict()}
    assert load_asr_task(stored, Path("a.pt")).model.main_head.blank_id == 5


def test_an_attention_decoder_learns_alone_on_a_vocabulary_without_a_blank():
    torch.manual_seed(0)
    task = make_asr_task([NO_BLANK], **SMALL | {"att_rate": 1, "num_encoder_layers": 1})
    batch, optimizer = make_batch(NO_BLANK), torch.optim.Adam(task.parameters(), 0.005)
    assert task.loss_weights == {"att": 1} and "output.bias" not in task.model.state_dict()
    assert task.model(batch.features, batch.feature_lengths).log_probs is None
    assert task.eval().evaluate(batch).sums["wer"] > 0
    for _ in range(60):
        optimizer.zero_grad()
        task(batch)["att"].backward()
        optimizer.step()
    together = task.evaluate(batch)
    assert together.sums["wer"] == 0
    assert task.evaluate(make_batch(NO_BLANK, slice(1, 2))).samples == {"BB": "BB -> BB"}


def test_a_looping_decoder_stops_at_each_rows_own_length():
    task = make_asr_task([USUAL], **SMALL | {"att_rate": 1}).eval()
    task.model.decoder.output.bias.data[USUAL.find("A")] = 1000
    assert [
        len(s.partition("-> ")[2]) for s in task.evaluate(make_batch(USUAL)).samples.values()
    ] == [13, 6, 15]


def test_an_encoder_can_bring_its_decoders_search(monkeypatch):
    class Constant(AttentionHead):
        def greedy_search(self, predicted, lengths):
            return [USUAL.encode("BB")] * len(lengths)

    monkeypatch.setattr(Conformer, "decoder_head", Constant)
    task = make_asr_task([USUAL], **SMALL | {"att_rate": 1}).eval()
    assert task.evaluate(make_batch(USUAL)).samples["AB BA"] == "AB BA -> BB"


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"att_rate": 0.3, "use_ctc": False}, {"att": 1}),
        (
            {"att_rate": 0.3, "use_ctc": False, **TRANSDUCER},
            {"pruned": 1, "simple": 0.5, "att": 0.3},
        ),
        ({"att_rate": 0.3, **TRANSDUCER}, {"pruned": 1, "simple": 0.5, "ctc": 0.2, "att": 0.3}),
    ],
)
def test_the_loss_weights_of_heads_in_combination(options, weights):
    found = make_asr_task([USUAL], **SMALL | options).loss_weights
    assert list(found.items()) == list(weights.items())


@pytest.mark.parametrize(
    ("tokenizer", "options", "message"),
    [
        (USUAL, {"use_ctc": False}, "without an output"),
        (USUAL, {"att_rate": 1, "use_ctc": True}, "no weight for the CTC loss"),
        (USUAL, {"att_rate": 1, "model": "sc_ctc"}, "no weight for the CTC loss"),
        (NO_BLANK, {}, "need a blank"),
        (SHUFFLED, {"loss": LossConfig(ctc_loss="k2")}, "blank to be token 0"),
    ],
)
def test_heads_that_cannot_train_are_refused(tokenizer, options, message):
    with pytest.raises(UserError, match=message):
        make_asr_task([tokenizer], **SMALL | options)


@pytest.mark.parametrize(("name", "loss"), [("encoder", "x"), ("ctc", "x"), ("x", "ctc")])
def test_a_recipes_head_cannot_take_a_name_that_is_in_use(name, loss):
    class Clashing(Head):
        def __init__(self, config, dim, tokenizer):
            super().__init__(config, {loss: 1})
            self.output = torch.nn.Linear(dim, 1)

    Clashing.name, encoder = name, make_asr_task([USUAL], **SMALL).model.encoder
    with pytest.raises(UserError, match=r"'(encoder|ctc)'"):
        AsrTask(encoder, [USUAL], FeatureConfig(), HeadsConfig(), own_heads={Clashing: None})
