"""Shallow fusion and LODR in both beam searches, against whole sentences' scores."""

from pathlib import Path

import pytest
import torch

from nunatak.decoding.choice import choose_methods, open_search
from nunatak.decoding.config import SearchFolders
from nunatak.decoding.lm.model import LanguageModel
from nunatak.decoding.lm.train import train_ngram
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.errors import UserError
from nunatak.runtime.precision import PrecisionConfig
from nunatak.text.tokenizer.characters import CharTokenizer
from support.beam_cases import LM_SCALE, make
from support.fast_paths import SMALL
from support.lm_scores import oracle
from support.neural_lms import save_lm, sentence_score
from support.small_models import TRANSDUCER, make_asr_task

METHODS = ["ctc-beam-search", "modified_beam_search"]
SCALE, LODR_SCALE, BONUS = 0.6, -0.3, 1.5


class Case:
    def __init__(self, folder, method, setup="words over letters", lm_type="rnn"):
        self.tokenizer, ngram = make(setup, folder)
        torch.manual_seed(0)
        task = make_asr_task([self.tokenizer], **SMALL | TRANSDUCER | {"use_ctc": True}).eval()
        for parameter in task.model.transducer.parameters():
            torch.nn.init.normal_(parameter, std=0.4)
        self.model = AcousticModel(task, Path(), torch.device("cpu"), PrecisionConfig())
        self.lm = save_lm(folder / "lm.pt", self.tokenizer, lm_type)
        a, b, c = self.tokenizer.text_symbols
        train_ngram([[a, b, c], [a, c, c, b], [b, a]], 2, folder / "lodr.arpa")
        self.lodr = oracle(LanguageModel(folder / "lodr.arpa", self.tokenizer))
        self.plain = {"method": method} | (
            {"lm": ngram.path, "lm_scale": LM_SCALE} if ngram else {}
        )
        self.fused = {"neural_lm": folder / "lm.pt", "neural_lm_fusion": True}
        self.fused |= {"neural_lm_scale": SCALE, "neural_length_bonus": BONUS}
        self.fused |= {"lodr_lm": folder / "lodr.arpa", "lodr_lm_scale": LODR_SCALE}

    def open(self, **options):
        methods = choose_methods(self.plain | options, ["method"])
        return open_search(self.model, methods, SearchFolders(None, Path()))

    def parts(self, tokens):
        lodr = self.lodr.score([self.tokenizer.symbols[token] for token in tokens])
        return {"neural_lm": sentence_score(self.lm, tokens), "lodr_lm": lodr}

    def gain(self, tokens):
        neural, lodr = self.parts(tokens).values()
        return SCALE * neural + LODR_SCALE * lodr + BONUS * len(tokens)


def random_outputs(lengths):
    """Some frames are certain blanks, which the CTC search skips."""
    torch.manual_seed(0)
    logits = torch.randn(len(lengths), max(lengths), 6)
    logits[..., 1:3] = -1000
    logits[..., 0] += 100 * (torch.rand(logits.shape[:2]) < 0.2)
    hidden = torch.randn(len(lengths), max(lengths), 32)
    return Outputs({"log_probs": logits.log_softmax(-1), "hidden": hidden}, torch.tensor(lengths))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("setup", "lm_type"),
    [("no lm", "rnn"), ("words over letters", "transformer"), ("unspaced words", "rnn")],
)
def test_a_wide_beam_equals_exhaustive_search(tmp_path, monkeypatch, method, setup, lm_type):
    """The plain search is exhaustive at this width, as its own tests show."""
    monkeypatch.setattr("nunatak.decoding.neural.fusion._FIRST_ROOM", 1)
    case, outputs = Case(tmp_path, method, setup, lm_type), random_outputs([3, 4, 1, 0])
    # With a text for each token sequence, the n-best lists merge none.
    monkeypatch.setattr(case.tokenizer, "decode", lambda ids: str(list(ids)))
    fused = case.open(nbest=600, **case.fused)(outputs)
    for plain, found in zip(case.open(nbest=600)(outputs), fused, strict=True):
        expected = {h.tokens: h.score + case.gain(h.tokens) for h in plain}
        assert {h.tokens: h.score for h in found} == pytest.approx(expected, abs=1e-3)
        assert [h.score for h in found] == sorted((h.score for h in found), reverse=True)
        assert found[0].rescores == pytest.approx(case.parts(found[0].tokens), abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lm_type", ["rnn", "transformer"])
def test_a_narrow_beam_reuses_slots_and_ignores_the_batch(tmp_path, monkeypatch, method, lm_type):
    case, outputs = Case(tmp_path, method, "no lm", lm_type), random_outputs([70, 7, 43])
    search = case.open(beam_size=3, nbest=3, **case.fused | {"neural_length_bonus": 4})
    together = search(outputs)
    assert len(together[0][0].tokens) > 16
    for h in (h for found in together for h in found):
        assert h.rescores == pytest.approx(case.parts(h.tokens), abs=1e-3)
        gain = case.gain(h.tokens) + (4 - BONUS) * len(h.tokens)
        assert h.score == pytest.approx(h.am_score + gain, abs=1e-3)
    monkeypatch.setattr("nunatak.decoding.neural.fusion._STATE_VALUES", {"cpu": 1})
    for alone, found in zip(search(outputs), together, strict=True):
        assert [h.tokens for h in alone] == [h.tokens for h in found]


@pytest.mark.parametrize("setup", ["no lm", "words over letters"])
def test_the_ctc_search_prunes_no_token_that_the_lm_would_save(tmp_path, setup):
    case = Case(tmp_path, METHODS[0], setup)
    outputs = random_outputs([1])
    outputs["log_probs"][0, 0] = torch.tensor([-0.1, -99, -99, -7, -5, -6])
    options = case.fused | {"neural_length_bonus": 60}
    assert case.open(beam_size=1, **options)(outputs)[0][0].tokens


@pytest.mark.parametrize("method", METHODS)
def test_rescoring_subtracts_lodr_and_reweighs_the_ngram(tmp_path, method):
    case = Case(tmp_path, method, "tokens")
    options = case.fused | {"neural_lm_fusion": False, "neural_length_bonus": 0}
    for h in case.open(nbest=8, lm_scale_offset=-0.2, **options)(random_outputs([5]))[0]:
        lodr = case.parts(h.tokens)["lodr_lm"]
        first = h.am_score + (LM_SCALE - 0.2) * h.lm_score
        wanted = first + SCALE * h.rescores["neural_lm"] + LODR_SCALE * lodr
        assert h.score == pytest.approx(wanted, abs=1e-3)


def test_an_lm_on_other_units_is_refused(tmp_path):
    case = Case(tmp_path, METHODS[0])
    save_lm(tmp_path / "other.pt", CharTokenizer.train(["A B C"]))
    for options, message in [
        ({"neural_lm": tmp_path / "other.pt"}, "other tokens.*--tokens-from"),
        ({"neural_lm": Path("openai-community/gpt2")}, "can only rescore"),
        ({"lodr_lm": tmp_path / "lm.arpa"}, "an LM of words"),
        ({"lodr_lm": None}, "LODR needs --lodr-lm"),
    ]:
        with pytest.raises(UserError, match=message):
            case.open(**case.fused | options)
