import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from nunatak.data.batching.batch import collate
from nunatak.data.batching.plan import FILLER_BATCH, Shape
from nunatak.models.layers import length_mask
from nunatak.models.tts.config import TtsModelConfig
from nunatak.models.tts.transformer import TransformerTts
from nunatak.recipe.find import load_datamodule
from nunatak.recipe.scripts import parse_train_flags
from nunatak.training.optim.config import ScheduleConfig
from support import fast_paths
from support.tts_helpers import TTS_RECIPE, make_tts_task, random_examples


def alone(example):
    return collate([example], Shape(1, len(example.features)), 80)


def losses_and_gradients(task, batches):
    task.zero_grad()
    losses = [task(batch) for batch in batches]
    sums = {name: sum(each[name] for each in losses) for name in task.loss_weights}
    sum(sums.values()).backward()
    counts = {name: sum(task.counts(batch)[name] for batch in batches) for name in sums}
    return sums, counts, [parameter.grad.clone() for parameter in task.parameters()]


@pytest.mark.parametrize("factor", [1, 2, 3, 7])
def test_padding_and_fillers_count_in_no_loss_and_no_gradient(factor):
    task, examples = make_tts_task(reduction_factor=factor), random_examples(factor, 5)
    batch = collate(examples, Shape(7, 53), 80)
    is_padding = ~length_mask(batch.feature_lengths, 53)[..., None]
    batch = replace(batch, features=batch.features + 50 * is_padding * torch.randn(7, 53, 80))
    padded = losses_and_gradients(task, [batch])
    apart = losses_and_gradients(task, [*map(alone, examples)])
    torch.testing.assert_close(padded, apart, rtol=1e-4, atol=1e-3)


def test_losses_are_their_definitions():
    task = make_tts_task(loss={"gate_pos_weight": 5, "guide_sigma": 0.3})
    task.model.norm.fit(3 * torch.randn(50, 80) - 2)
    for example in random_examples(0, 4):
        batch, frames = alone(example), len(example.features)
        steps, tokens = math.ceil(frames / 3), len(example.tokens) + 1
        out = task.model(batch.tokens, batch.token_lengths, batch.features, batch.feature_lengths)
        target, is_last = task.model.norm(batch.features), torch.eye(steps)[-1:]
        heads = out.alignments[0].mean(dim=0)
        torch.testing.assert_close(heads[:, :tokens].sum(dim=1), torch.ones(steps))
        off_diagonal = sum(
            heads[t, n] * (1 - math.exp(-(((t + 0.5) / steps - (n + 0.5) / tokens) ** 2) / 0.18))
            for t in range(steps)
            for n in range(tokens)
        )
        weight = torch.tensor(5.0)
        wanted = {
            "mel": F.l1_loss(out.coarse, target),
            "postnet": F.l1_loss(out.refined, target),
            "gate": F.binary_cross_entropy_with_logits(out.gate, is_last, pos_weight=weight),
            "guide": off_diagonal / steps,
        }
        counts = task.counts(batch)
        torch.testing.assert_close({k: loss / counts[k] for k, loss in task(batch).items()}, wanted)


def test_guided_alignment_is_the_attention_that_the_layer_uses():
    layer = make_tts_task().model.decoder[0]
    layer.feed_forward[3].weight.detach().zero_(), layer.feed_forward[3].bias.detach().zero_()
    layer.self_attention.merge = lambda _: 0
    x, memory, mask = (
        torch.randn(2, 5, 16),
        torch.randn(2, 4, 16),
        length_mask(torch.tensor([4, 2]), 4),
    )
    output, alignment = layer(x, (torch.ones(1), torch.zeros(1)), memory, mask)
    attended = alignment @ layer.text_attention.keys_and_values(memory)[1]
    wanted = x + layer.text_attention.project_out(attended.transpose(1, 2).flatten(2))
    torch.testing.assert_close(output, wanted)


def test_filler_batch_adds_zero_and_reaches_every_parameter():
    sums, counts, gradients = losses_and_gradients(
        make_tts_task(), [collate([], FILLER_BATCH.shape, 80)]
    )
    assert not any(sums.values()) and not any(counts.values())
    assert all(gradient.eq(0).all() for gradient in gradients)


def test_bf16_follows_the_plain_step():
    steps = [[fast_paths.make_batch(shape, 1)] for shape in fast_paths.SHAPES]
    plain, bf16 = (
        fast_paths.take_steps(make_tts_task(), steps, precision=name) for name in ("fp32", "bf16")
    )
    torch.testing.assert_close(bf16[1]["figures"], plain[1]["figures"], rtol=0.05, atol=0)


@pytest.mark.parametrize("path", sorted(TTS_RECIPE.glob("conf/*.yaml")), ids=lambda path: path.stem)
def test_every_config_builds_and_scales_its_rate(path, tmp_path):
    flags = ["--work-dir", str(tmp_path), "--config", path.stem]
    module = load_datamodule(TTS_RECIPE)
    settings, _ = parse_train_flags(module, None, flags)
    with torch.device("meta"):
        model = TransformerTts(settings[TtsModelConfig], 80, 50)
    millions = {"tiny": 1, "small": 10, "large": 55}[path.stem]
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.5)
    assert settings[ScheduleConfig].lr_scaling == "sqrt"
