import pytest
import torch

from nunatak.data.batching.batch import collate
from nunatak.data.batching.plan import Shape
from support.tts_helpers import make_tts_task, random_examples


def generate(model, examples, caps, **options):
    batch = collate(examples, Shape(len(examples), 40), 80)
    result = model.generate(batch.tokens, batch.token_lengths, torch.tensor(caps), **options)
    return [(mel[:frames], bool(stopped)) for mel, frames, stopped in zip(*result, strict=True)]


@pytest.mark.parametrize("dropout_seed", [None, 7])
@pytest.mark.parametrize("factor", [1, 2, 5])
def test_cache_and_batch_change_no_frame(factor, dropout_seed):
    model = make_tts_task(reduction_factor=factor, prenet_dropout=0.5).eval().model
    examples, caps, gates = random_examples(factor, 8), [40, 7, 33, 40, 1, 25, 20, 40], []
    model.to_gate.register_forward_hook(lambda _, __, logits: gates.append(logits.sigmoid()))
    generate(model, examples, [20] * 8, gate_threshold=1, dropout_seed=dropout_seed)
    threshold = torch.cat(gates, dim=1).amax(dim=1).quantile(0.5)  # that half of the rows reach
    options = {"gate_threshold": float(threshold), "dropout_seed": dropout_seed}
    together = generate(model, examples, caps, **options)
    uncached = generate(model, examples, caps, cached=False, **options)
    alone = [generate(model, [e], [c], **options)[0] for e, c in zip(examples, caps, strict=True)]
    torch.testing.assert_close([uncached, alone], [together] * 2, atol=1e-4, rtol=0)
    assert {stopped for _, stopped in together} == {True, False}


def test_dropout_is_on_only_with_a_seed_and_follows_it():
    model = make_tts_task(prenet_dropout=0.5).eval().model
    off, off_again, first, first_again, second = (
        generate(model, random_examples(0, 1), [12], gate_threshold=1, dropout_seed=seed)[0][0]
        for seed in (None, None, 1, 1, 2)
    )
    assert torch.equal(off, off_again) and torch.equal(first, first_again)
    assert not torch.equal(off, first) and not torch.equal(first, second)


def test_generation_is_what_training_would_predict_from_the_same_frames():
    model = make_tts_task().eval().model
    model.norm.fit(3 * torch.randn(50, 80) - 2)
    for parameter in model.postnet.convolutions[-1].parameters():
        parameter.detach().zero_()  # so that the output is what the decoder was fed
    batch = collate(random_examples(0, 3), Shape(3, 40), 80)
    text = batch.tokens, batch.token_lengths
    mel, lengths, _ = model.generate(*text, torch.full((3,), 30), gate_threshold=1)
    torch.testing.assert_close(model.denormalize(model(*text, mel, lengths).refined), mel)


def test_gate_ends_a_sentence_and_else_the_cap_does():
    model, examples = make_tts_task().eval().model, random_examples(0, 3)
    for bias, wanted in ((20, [(3, True)] * 3), (-20, [(3, False), (9, False), (30, False)])):
        model.to_gate.bias.detach().fill_(bias)
        spoken = generate(model, examples, [0, 11, 30])
        assert [(len(mel), stopped) for mel, stopped in spoken] == wanted
