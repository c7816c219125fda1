"""Adapters on linear layers, and their merging."""

import copy

import pytest
import torch
from torch import nn

from nunatak.models.lora import LoraLinear, add_adapters, merge_adapters
from support.fast_paths import SHAPES, make_batch, make_task
from support.small_models import LIVE, case_name


def adapted(model, rank=2, scale=1.5):
    """A copy with adapters that are not zero."""
    model = copy.deepcopy(model)
    add_adapters(model, [*dict(model.named_parameters(remove_duplicate=False))], rank, scale)
    for layer in (m for m in model.modules() if isinstance(m, LoraLinear)):
        nn.init.normal_(layer.lora_b.weight, std=0.1)
    return model


def load_merged(plain, model, scale=1.5):
    weights = {k.replace("base_weight", "weight"): t for k, t in model.state_dict().items()}
    plain.load_state_dict(merge_adapters(weights, scale))


@pytest.mark.parametrize(
    "options",
    [{"att_rate": 0.3}, {"model": "hc_ctc"}, {"model": "deepspeech2"}, LIVE],
    ids=case_name,
)
def test_every_adapter_trains_and_the_merged_model_has_the_same_losses(options):
    plain = make_task(**options)
    batch = make_batch(SHAPES[0], 0, inner_levels=len(plain.tokenizers) - 1)
    task, before = adapted(plain), plain.eval()(batch)
    sum(task(batch).values()).backward()
    for name, parameter in task.named_parameters():
        assert (parameter.grad is not None) == parameter.requires_grad == (".lora_" in name), name
    load_merged(plain, task)
    torch.testing.assert_close(plain(batch), task.eval()(batch), rtol=1e-4, atol=0)
    assert not torch.isclose(sum(plain(batch).values()), sum(before.values()), rtol=1e-3)


def test_a_parent_that_reads_the_weight_gets_the_adapted_one():
    torch.manual_seed(0)
    plain, x = nn.MultiheadAttention(8, 2), torch.randn(5, 1, 8)  # It never calls `out_proj`.
    model = adapted(plain)
    output = model(x, x, x)[0]
    output.square().sum().backward()
    assert model.out_proj.lora_a.weight.grad.any() and model.out_proj.base_weight.grad is None
    load_merged(plain, model)
    torch.testing.assert_close(plain(x, x, x)[0], output)


def test_tied_frozen_new_and_subclassed_layers_get_no_adapter():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    names = ("plain", "tied", "frozen", "new")
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
    model.update({"embedding": nn.Embedding(4, 4), "own": Scaled(4, 4)})
    model.tied.weight, x = model.embedding.weight, torch.randn(3, 4)
    model.frozen.requires_grad_(False)
    before = model.plain(x)
    pretrained = [name for name in model.state_dict() if not name.startswith("new.")]
    assert add_adapters(model, pretrained, 2, 1.0) == ["plain.base_weight"]
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained == {"plain.lora_a.weight", "plain.lora_b.weight", "new.weight", "new.bias"}
    assert torch.equal(model.plain(x), before)
