"""decode.py with language models, graphs, the attention decoder and tuning."""

import gzip
import json
import shutil

import pytest
import torch

from helpers import WORDS, decode_here
from nunatak.decoding import attention_rescoring as attention
from nunatak.decoding.graph.k2_backend import k2_imports
from nunatak.decoding.hypothesis import Hypothesis
from nunatak.decoding.lm.train import train_ngram
from nunatak.decoding.model import AcousticModel
from nunatak.evaluation.results import read_recogs
from nunatak.files import read_records
from nunatak.reporting import page as report
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint
from nunatak.runtime.precision import PrecisionConfig
from support.altered_models import save_misspelling_model
from support.small_models import load_asr_task


@pytest.fixture(scope="module")
def weak(trained, tmp_path_factory):
    """Flags for a model that misspells SUGAR, which a language model can put right."""
    path = tmp_path_factory.mktemp("weak") / "weak.pt"
    return ["--checkpoint", save_misspelling_model(trained, path)]


@pytest.fixture
def decode(trained_copy, monkeypatch):
    """Decodes the test set, and returns the result and the scored utterances."""
    monkeypatch.setattr(
        report, "_chart", lambda *_: None
    )  # drawing takes longer than these decodes

    def call(*flags):
        assert decode_here(trained_copy, "--test-sets", "test-clean", *flags) == 0
        result = read_records(trained_copy / "exp/results.jsonl")[-1]
        return result, read_recogs(trained_copy / "exp" / result["recogs"])

    return call


def said(rows, word):
    return sum(row.hypothesis.count(word) for row in rows)


@pytest.mark.parametrize("method", ["ctc-beam-search", "1best", "attention-decoder"])
def test_a_tuned_method_beats_greedy_in_any_batch(decode, weak, method):
    result, rows = decode(*weak, "--method", method)
    assert result["tuned_on"] == ["dev-clean-2"]
    assert result["errors"] < decode(*weak)[0]["errors"]
    alone, rows_alone = decode(*weak, "--method", method, "--batch-size", 1)
    assert (alone["recogs"], rows_alone) == (result["recogs"], rows)


def test_tuning_reads_dev_and_never_test(decode, weak, trained_copy):
    flags = [*weak, "--method", "ctc-beam-search"]
    tuned, rows = decode(*flags)
    scales = ["--lm-scale", tuned["lm_scale"], "--length-bonus", tuned["length_bonus"]]
    given, rows_given = decode(*flags, *scales)
    assert rows_given == rows and "tuned_on" not in given

    def silence(part):
        path = trained_copy / f"data/fbank/librispeech_cuts_{part}.jsonl.gz"
        cuts = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        for cut in cuts:
            cut["supervisions"][0]["text"] = "X"
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, cuts)).encode()))
        return decode(*flags)[0]

    assert silence("test-clean")["recogs"] == tuned["recogs"]  # the name holds the scales
    assert silence("dev-clean-2")["recogs"] != tuned["recogs"]


def test_hotwords_nbest_and_a_users_lm(decode, weak, trained_copy, tmp_path):
    flags = [*weak, "--method", "ctc-beam-search", "--length-bonus", 0, "--lm-scale"]
    plain, rows = decode(*flags, 1, "--nbest", 3, "--beam-size", 4)
    lists = read_records(trained_copy / "exp" / plain["nbest"])
    assert [entry["hypotheses"][0]["text"].split() for entry in lists] == [
        r.hypothesis for r in rows
    ]
    assert max(len(entry["hypotheses"]) for entry in lists) == 3

    (tmp_path / "words.txt").write_text("sugar\n")
    boosted, more = decode(*flags, 0, "--hotwords", tmp_path / "words.txt", "--hotword-boost", 3)
    assert said(more, "SUGAR") > said(decode(*flags, 0)[1], "SUGAR")
    train_ngram([[w.lower()] for w in WORDS if w != "SUGAR"], 1, tmp_path / "own.arpa")
    own, fewer = decode(*flags, 1, "--lm-dir", tmp_path)
    assert said(fewer, "SUGAR") < said(rows, "SUGAR")
    assert len({result["recogs"] for result in (plain, boosted, own)}) == 3


def test_attention_scores_are_those_of_one_sequence_alone(trained, monkeypatch):
    path = trained / "exp/best-valid-loss.pt"
    task = load_asr_task(load_checkpoint(path), path)
    model = AcousticModel(task, path, torch.device("cpu"), PrecisionConfig())
    torch.manual_seed(0)
    noise = [torch.randn(samples).numpy() for samples in (9000, 200, 4000)]
    lists = [
        [Hypothesis("", tuple(torch.randint(3, 20, [size]).tolist())) for size in sizes]
        for sizes in ([3], [0, 5, 1, 2, 4], [2, 6])
    ]
    expected = []
    for samples, found in zip(noise, lists, strict=True):
        alone = model.encode(model.batch([samples]), ("log_probs", "hidden"))
        expected += [attention.AttentionRescorer(model)(alone, [[h]])[0][0] for h in found]
    outputs = model.encode(model.batch(noise), ("log_probs", "hidden"))
    for budget in (1, 2500, 1 << 25):
        monkeypatch.setattr(attention, "_VALUES_AT_ONCE", budget)
        scored = attention.AttentionRescorer(model)(outputs, lists)
        scores = [score for found in scored for score in found]
        assert scores == pytest.approx(expected, abs=1e-4)


def test_every_method_on_k2(decode, weak, k2_python):
    def on_k2(method, *flags):
        result, rows = decode(*weak, "--method", method, "--k2-python", k2_python, *flags)
        assert (result["backend"], result["utterances"]) == ("k2 subprocess", 20)
        return result["errors"], rows

    greedy, greedy_rows = decode(*weak)
    assert on_k2("ctc-decoding")[1] == greedy_rows
    scale = ["--lm-scale", 0.5]
    errors, rows = on_k2("1best", *scale)
    assert rows == decode(*weak, "--method", "1best", *scale)[1]
    paths = [*scale, "--num-paths", 20, "--nbest-scale", 0.5]
    assert on_k2("nbest", *paths, "--batch-size", 1)[1] == rows
    assert on_k2("nbest-oracle", *paths)[0] <= errors < greedy["errors"]
    assert on_k2("nbest-rescoring", *paths)[0] < greedy["errors"]
    assert on_k2("whole-lattice-rescoring")[0] < greedy["errors"]
    assert on_k2("attention-decoder", *paths)[0] < greedy["errors"]


def test_an_empty_lattice_is_flagged(decode, trained_copy, tmp_path, capsys):
    long_word = "APPLE" * 200  # no clip has the frames for it
    (tmp_path / "lm.arpa").write_text(
        f"\\data\\\nngram 1=3\n\\1-grams:\n-99 <s>\n-1 </s>\n-1 {long_word}\n\\end\\\n"
    )
    state = load_checkpoint(trained_copy / "exp/best-valid-error.pt")
    state["model"]["output.bias"][0] -= 30  # the empty sentence falls out of the beam
    save_checkpoint(trained_copy / "exp/best-valid-error.pt", state)
    plain = ["--use-averaged-model", "false"]
    graph = ["--method", "1best", "--lm", tmp_path / "lm.arpa", "--lm-scale", 0.5]
    result, rows = decode(*plain, *graph)
    assert result["fallbacks"] and "fell back to greedy" in capsys.readouterr().out
    greedy = {row.id: row for row in decode(*plain)[1]}
    assert all(row == greedy[row.id] for row in rows if row.id in result["fallbacks"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method no-such", "Use one of: ctc-beam-search"),
        ("--beam-size 4", "ctc-decoding does not use --beam-size"),
        ("--method 1best --num-paths 5", "1best does not use --num-paths"),
        ("--method ctc-beam-search --hotword-boost 2", "needs --hotwords"),
        ("--method ctc-beam-search --nbest 9 --beam-size 4", "more than --beam-size"),
        ("--method ctc-beam-search --lm absent.arpa", "absent.arpa: cannot be read"),
        ("--method 1best --lm-dir absent", "holds no ARPA file"),
        ("--method attention-decoder --beam-size 4 --nbest-scale 1", "not both"),
        ("--method nbest --k2-python absent", "no such program"),
    ],
)
def test_flags_that_cannot_work_are_refused(trained, tmp_path, flags, message):
    place = ["--exp-dir", tmp_path, "--checkpoint", trained / "exp/best-valid-loss.pt"]
    assert message in decode_here(trained, *place, *flags.split())


@pytest.mark.skipif(k2_imports(), reason="k2 is installed")
def test_a_method_that_needs_k2_says_how_to_get_it(trained_copy):
    assert "install_k2.sh" in decode_here(trained_copy, "--method", "nbest")


def test_lang_dir_holds_the_graph_and_must_match(decode, trained_copy, prepared, tmp_path):
    lang_dir = shutil.copytree(
        trained_copy / "data/lang_bpe_100", tmp_path / "lang", ignore=shutil.ignore_patterns("HLG*")
    )
    decode("--method", "1best", "--lm-scale", 1, "--lang-dir", lang_dir)
    assert list(lang_dir.glob("HLG-*/HLG.fst"))
    assert "other tokens" in decode_here(trained_copy, "--lang-dir", prepared / "data/lang_bpe_80")


def test_a_config_may_hold_the_keys_of_other_methods(decode, tmp_path):
    (tmp_path / "conf.yaml").write_text("method: ctc-beam-search\nlm-scale: 0.3\nnum-paths: 5\n")
    assert decode("--config", tmp_path / "conf.yaml")[0]["lm_scale"] == 0.3
    assert (
        "lm_scale" not in decode("--config", tmp_path / "conf.yaml", "--method", "ctc-decoding")[0]
    )
