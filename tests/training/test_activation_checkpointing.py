"""--activation-checkpointing, and the advice that names it."""

import copy
import re

import pytest
import torch
from torch import nn

from forked import Ranks
from helpers import same_weights, train_here
from nunatak.training.layers import checkpoint_activations
from support import faults
from support.small_models import ZIPFORMER
from support.whispers import talker

ON = ["--activation-checkpointing", "true"]
ZIPFORMER_FLAGS = [
    word
    for name, value in ZIPFORMER.items()
    for word in (f"--{name.replace('_', '-')}", str(value).strip("(,)").replace(" ", ""))
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--att-rate", 0.3, "--num-encoder-layers", 2, "--model", "sc_ctc"],
        ["--encoder", "fastconformer", "--use-transducer", "true"],
        ["--model", "deepspeech2", "--rnn-dim", 8, "--num-rnn-layers", 1],
        [*ZIPFORMER_FLAGS, "--att-rate", 0.3, "--balancers", "true", "--causal", "true"],
        ["--dropout", 0.1, "--init-from"],
    ],
    ids=["conformer", "fastconformer", "deepspeech2", "zipformer", "whisper"],
)
def test_a_run_with_dropout_keeps_its_bits(work, tmp_path, private_cache, flags):
    if flags[-1] == "--init-from":
        flags = [*flags, talker(tmp_path / "model", max_tokens=128)]
    for name, more in (("plain", []), ("recomputed", ON)):
        assert train_here(work, *flags, *more, "--max-steps", 3, "--exp-dir", work / name) == 0
    assert same_weights(work / "plain", work / "recomputed")


def test_a_layer_runs_twice_and_batch_norm_counts_once():
    layer = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1))
    plain, calls = nn.ModuleList([layer]), []
    recomputed = copy.deepcopy(plain)
    checkpoint_activations(recomputed)
    recomputed[0][0].register_forward_hook(lambda *_: calls.append(1))
    for model in (plain, recomputed):
        torch.manual_seed(0)
        model[0](torch.randn(8, 4)).square().sum().backward()
    assert len(calls) == 2
    torch.testing.assert_close(plain.state_dict(), recomputed.state_dict(), rtol=0, atol=0)
    assert torch.equal(plain[0][0].weight.grad, recomputed[0][0].weight.grad)


def test_out_of_memory_says_what_each_flag_would_save(work):
    flags = ["--num-encoder-layers", 6, "--optimizer", "muon"]
    [message] = Ranks(work, *flags, world=1, faults={0: faults.no_memory_for_backward(100)}).fail()
    found = re.search(r"checkpointing true would cut .* from ([\d.]+) MB to ([\d.]+) MB,", message)
    assert float(found[2]) < float(found[1]) / 2
    assert "--shard-model true --world-size 8 --optimizer adamw would cut" in message
