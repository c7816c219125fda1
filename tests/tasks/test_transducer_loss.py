"""The transducer's losses against a sum over all paths, and against k2's in its own environment."""

import itertools
import json
import subprocess

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nunatak.decoding.graph.k2_backend import k2_environment
from nunatak.models.config import HeadsConfig
from nunatak.models.heads import transducer_loss
from nunatak.models.heads.config import LossConfig
from nunatak.models.heads.transducer import Transducer
from nunatak.models.heads.transducer_loss import TransducerLoss
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from support.fast_paths import make_batch, make_task
from support.small_models import TRANSDUCER

DIM = 6


def problem(lengths, counts, seed=0, vocabulary=9, spare=1, **sizes):
    """A head with sharp outputs, and the other arguments of the loss."""
    torch.manual_seed(seed)
    tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, *map(chr, range(0x4E03, 0x4E00 + vocabulary))])
    head = Transducer(HeadsConfig(**TRANSDUCER | sizes), DIM, tokenizer, LossConfig())
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    hidden = torch.randn(len(lengths), max(lengths), DIM).requires_grad_()
    tokens = torch.randint(1, vocabulary, (len(lengths), max(counts) + spare))
    tokens *= torch.arange(tokens.size(1)) < torch.tensor(counts)[:, None]
    return head, hidden, tokens, torch.tensor(lengths), torch.tensor(counts)


def sum_over_paths(log_probs, tokens, allowed, rnnt_type):
    """`log_probs` is (frames, tokens + 1, vocabulary). A path gives each token a frame."""
    scores = []
    for frames in itertools.combinations_with_replacement(range(len(log_probs)), len(tokens)):
        arcs = [(t, u, token) for u, (t, token) in enumerate(zip(frames, tokens, strict=True))]
        arcs += [(t, sum(frame <= t for frame in frames), 0) for t in range(len(log_probs))]
        if rnnt_type == "modified":
            arcs = [(t, u, token) for t, u, token in arcs if token or t not in frames]
        is_possible = rnnt_type == "regular" or len(set(frames)) == len(frames)
        if is_possible and all(u in allowed[t] for t, u, _ in arcs):
            scores.append(sum(log_probs[arc] for arc in arcs))
    return -torch.stack(scores).logsumexp(dim=0)


@pytest.mark.parametrize("prune_range", [2, 3, 50])
@pytest.mark.parametrize("context_size", [1, 2, 3])
@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_both_losses_are_sums_over_paths(prune_range, context_size, rnnt_type, monkeypatch):
    """The joiner is called as a search calls it, so this also holds the two to one context."""
    bands, choose = [], transducer_loss.choose_band
    monkeypatch.setattr(
        transducer_loss, "choose_band", lambda *given: bands.append(choose(*given)) or bands[0]
    )
    head, hidden, *rest = problem(
        [6, 5, 1, 3], [4, 2, 1, 0], context_size, context_size=context_size
    )
    found = TransducerLoss(
        LossConfig(prune_range=prune_range, lm_only_scale=0, rnnt_type=rnnt_type)
    )(head, hidden, *rest)
    wanted = {"simple": [], "pruned": []}
    for frames, tokens, length, count, band in zip(hidden, *rest, bands[0], strict=True):
        frames, tokens = frames[:length, None], tokens[:count].tolist()
        history = torch.tensor([-1] * (context_size - 1) + [0, *tokens])
        contexts = history.unfold(0, context_size, 1)
        simple = head.simple_frames(frames) + head.simple_context(head.read_tokens(contexts)[:, 0])
        real = head.join(head.project_frames(frames), head.predict(contexts))
        everywhere = [range(count + 1)] * length
        wanted["simple"].append(
            sum_over_paths(simple.log_softmax(-1), tokens, everywhere, rnnt_type)
        )
        allowed = everywhere if prune_range == 50 else band.tolist()
        wanted["pruned"].append(sum_over_paths(real.log_softmax(-1), tokens, allowed, rnnt_type))
    for name, rows in wanted.items():
        assert_close(found[name], torch.stack(rows), rtol=1e-5, atol=1e-5)
        gradients = (
            torch.autograd.grad(each, [hidden, head.embedding.weight], retain_graph=True)
            for each in (found[name].sum(), sum(rows))
        )
        assert_close(*gradients, rtol=1e-4, atol=1e-4)


WITH_K2 = """
import json, k2, torch

def run(case):
    names = ["am", "lm", "frames", "contexts", "weight", "bias"]
    am, lm, frames, contexts, weight, bias = leaves = [
        torch.tensor(case[name], requires_grad=True) for name in names]
    shared = dict(symbols=torch.tensor(case["tokens"]), termination_symbol=0, reduction="none",
                  boundary=torch.tensor(case["boundary"]), rnnt_type=case["rnnt_type"])
    simple, (px, py) = k2.rnnt_loss_smoothed(
        lm=lm, am=am, lm_only_scale=case["lm_only_scale"], am_only_scale=case["am_only_scale"],
        return_grad=True, **shared)
    ranges = k2.get_rnnt_prune_ranges(px, py, shared["boundary"], case["prune_range"])
    heard, expected = k2.do_rnnt_pruning(frames, contexts, ranges)
    logits = (heard + expected).tanh() @ weight.T + bias
    pruned = k2.rnnt_loss_pruned(logits, ranges=ranges, **shared)
    (simple.sum() + pruned.sum()).backward()
    return [each.tolist() for each in (simple, pruned, *(leaf.grad for leaf in leaves))]

print(json.dumps([run(case) for case in json.loads(input())]))
"""
# k2 lets padding into the unigram of am_only_scale, so that case has none. It chooses a modified
# lattice's band by another rule, so in that case the band holds every node.
K2_CASES = [
    ([40, 31, 12, 25], [12, 9, 11, 1], LossConfig()),
    ([40, 31, 12, 25], [12, 9, 11, 1], LossConfig(prune_range=2, lm_only_scale=0)),
    ([20, 9], [3, 2], LossConfig()),
    ([20, 9, 6], [7, 2, 6], LossConfig(rnnt_type="modified", prune_range=8)),
    ([30, 22], [8, 8], LossConfig(prune_range=3, lm_only_scale=0.1, am_only_scale=0.2)),
]


def test_losses_and_gradients_equal_k2s(k2_python):
    cases, ours = [], []
    for seed, (lengths, counts, config) in enumerate(K2_CASES):
        head, hidden, tokens, *sizes = problem(lengths, counts, seed, spare=3)
        layers = ["simple_frames", "simple_context", "project_frames", "project_context"]
        outputs = {}
        for layer in (getattr(head, name) for name in layers):
            layer.register_forward_hook(lambda key, _, x, seen=outputs: seen.__setitem__(key, x))
        losses = TransducerLoss(config)(head, hidden, tokens, *sizes)
        leaves = [*(outputs[getattr(head, name)] for name in layers), *head.output.parameters()]
        gradients = torch.autograd.grad(sum(losses.values()).sum(), leaves)

        def unpadded(tensors, width=max(counts) + 1):  # noqa: B008
            return [x[:, :width] if n in (1, 3) else x for n, x in enumerate(tensors)]

        names = ["am", "lm", "frames", "contexts", "weight", "bias"]
        case = {name: x.tolist() for name, x in zip(names, unpadded(leaves), strict=True)}
        case["tokens"] = tokens[:, : max(counts)].tolist()
        case["boundary"] = [[0, 0, *ends] for ends in zip(counts, lengths, strict=True)]
        cases.append(case | vars(config))
        ours.append([losses["simple"], losses["pruned"], *unpadded(gradients)])
    printed = subprocess.check_output(
        [k2_python, "-I", "-B", "-c", WITH_K2],
        input=json.dumps(cases).encode(),
        env=k2_environment(k2_python),
    )
    theirs = [[*map(torch.tensor, results)] for results in json.loads(printed)]
    assert_close(ours, theirs, rtol=1e-4, atol=5e-4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_padding_and_other_rows_change_nothing(seed, rnnt_type):
    head, hidden, tokens, lengths, counts = problem([30, 8, 17], [9, 8, 2], seed, spare=7)
    loss = TransducerLoss(LossConfig(prune_range=3, rnnt_type=rnnt_type))
    together = loss(head, hidden, tokens, lengths, counts)
    assert together["pruned"].isfinite().all()
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        own = hidden[None, row, :length], tokens[None, row, : count + 1], length[None], count[None]
        assert_close(loss(head, *own), {name: x[None, row] for name, x in together.items()})


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, kernel, _types, arguments=(), options=None):
        result = kernel(*arguments, **(options or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.values = max([self.values, *sizes])
        return result


def test_no_tensor_has_frames_by_tokens_by_vocabulary():
    arguments = problem([100, 90], [60, 50], vocabulary=300)
    with LargestTensor() as largest:
        sum(TransducerLoss(LossConfig(am_only_scale=0.1))(*arguments).values()).sum().backward()
    assert largest.values == 2 * 100 * LossConfig.prune_range * 300


@pytest.mark.parametrize(
    ("step", "simple", "pruned"), [(0, 1, 0.1), (1000, 0.75, 0.55), (2000, 0.5, 1), (9000, 0.5, 1)]
)
def test_the_weights_follow_icefalls_ramp(step, simple, pruned):
    task = make_task(**TRANSDUCER, use_ctc=True)
    task.step.fill_(step)
    weights = {name: float(w * task.ramps().get(name, 1)) for name, w in task.loss_weights.items()}
    assert weights == pytest.approx({"simple": simple, "pruned": pruned, "ctc": 0.2})


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_validation_passes_over_a_transcript_that_no_band_can_hold(rnnt_type):
    task = make_task(rnnt_type=rnnt_type, **TRANSDUCER).eval()
    result = task.evaluate(make_batch((2, 20), 0, tokens=40))
    assert result.sums["pruned"] == 0 <= result.sums["simple"] < torch.inf
