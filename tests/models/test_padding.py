"""Every model: padding changes nothing, and its lengths are what it says."""

import numpy as np
import pytest
import torch

from nunatak.models.config import MODELS
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer
from support.small_models import (
    CAUSAL_ZIPFORMER,
    FASTCONFORMER,
    ZIPFORMER,
    case_name,
    make_asr_task,
)

BINS = 20
SIZES = {"attention_dim": 16, "nhead": 2, "feedforward_dim": 16, "num_encoder_layers": 3}
SIZES |= {"subsampling_channels": 3, "rnn_dim": 12, "num_rnn_layers": 2, "cnn_channels": 3}
CASES = [{"model": name} for name in MODELS] + [
    {"model": "ctc", "subsampling_factor": 2},
    {"model": "ctc", "subsampling_factor": 6},
    {"model": "deepspeech", "rnn_cell": "lstm", "rnn_stride": 3},
    {"model": "deepspeech2", "rnn_stride": 4},
    FASTCONFORMER | {"model": "sc_ctc"},
    FASTCONFORMER | {"model": "ctc", "subsampling_factor": 2},
    ZIPFORMER | {"model": "ctc"},
    ZIPFORMER | {"model": "sc_ctc"},
    CAUSAL_ZIPFORMER | {"model": "ctc"},
    CAUSAL_ZIPFORMER | {"model": "hc_ctc", "chunk_size": (-1,)},
]


def build(**changes):
    torch.manual_seed(0)
    letters = ["ABCDEF", "AB", "ABCD"] if changes["model"] == "hc_ctc" else ["ABCDEF"]
    tokenizers = [CharTokenizer([*SPECIAL_SYMBOLS, *each]) for each in letters]
    model = make_asr_task(tokenizers, BINS, **SIZES | {"dropout": 0.0} | changes).model
    model.fit_features(3 * torch.randn(50, BINS) - 8)
    with torch.no_grad():  # a bias of zero would hide a missing mask
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.fixture(params=CASES, ids=case_name)
def model(request):
    return build(**request.param)


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_an_utterance_is_the_same_alone_and_in_a_batch_padded_with_garbage(model, training):
    model.train(training)
    lengths = torch.tensor([*range(1, 61), 100])
    features = 3 * torch.randn(len(lengths), 100, BINS) - 8
    for row, length in enumerate(lengths):
        features[row, length:] = (1e4, float("nan"), -float("inf"))[row % 3]
    together = model.predict(features, lengths)
    assert together.log_probs.isfinite().all()
    for row, length in enumerate(lengths.tolist()):
        alone = model.predict(features[None, row, :length], lengths[None, row])
        frames = alone.log_probs.size(1)
        assert frames == model.output_lengths(length) == together.mask[row].sum()
        for batched, single in zip(
            [together.log_probs, *together.inner_logits],
            [alone.log_probs, *alone.inner_logits],
            strict=True,
        ):
            assert (batched[row, :frames] - single[0]).abs().max() < 1e-4


@torch.no_grad()
def test_decoding_sees_the_output_that_was_trained(model):
    arguments = torch.randn(2, 30, BINS), torch.tensor([30, 11])
    trained = model.predict(*arguments)
    assert torch.equal(model(*arguments).log_probs, trained.log_probs)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(*arguments).log_probs
    assert rounded.dtype == torch.float32
    assert (rounded - trained.log_probs).abs().max() < 0.3


def test_min_input_frames_is_the_least_that_is_enough(model):
    wanted = np.array([7, 1, 2, 300, 7], np.int32)
    frames = model.min_input_frames(wanted)
    fewest = model.output_lengths(np.array(1))  # A causal model's tail makes this more than 1.
    assert (model.output_lengths(frames) == wanted.clip(min=fewest)).all()
    assert ((frames == 1) | (model.output_lengths(frames - 1) < wanted)).all()


@pytest.mark.parametrize("name", ["deepspeech", "deepspeech2"])
def test_the_recurrence_runs_both_ways(name):
    features = torch.randn(1, 60, BINS, requires_grad=True)
    log_probs = build(model=name, rnn_cell="gru")(features, torch.tensor([60])).log_probs
    for output, far_input in ((0, 30), (-1, 29)):  # beyond the reach of the convolutions
        (gradient,) = torch.autograd.grad(log_probs[0, output, 3], features, retain_graph=True)
        assert gradient[0, far_input].abs().max() > 0


@pytest.mark.parametrize(
    ("name", "layers", "weight"),
    [("inter_ctc", (9,), 0.3), ("sc_ctc", (3, 6, 9, 12, 15), 0.5), ("hc_ctc", (6, 12), 2 / 3)],
)
def test_default_inner_layers_and_weights(name, layers, weight):
    model = build(model=name, num_encoder_layers=18)
    assert (model.inner.layers, model.inter_weight) == (layers, weight)


@pytest.mark.parametrize(
    ("name", "feeds_back"), [("inter_ctc", False), ("sc_ctc", True), ("hc_ctc", True)]
)
def test_inner_predictions_reach_the_output_only_where_they_are_fed_back(name, feeds_back):
    encoded = build(model=name).predict(torch.randn(1, 30, BINS), torch.tensor([30]))
    inner = encoded.inner_logits
    gradients = torch.autograd.grad(encoded.log_probs[0, :, 3].sum(), inner, allow_unused=True)
    assert [gradient is not None for gradient in gradients] == [feeds_back] * len(inner) != []
