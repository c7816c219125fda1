"""Small random neural LMs, saved as users have them."""

import json

import torch

from nunatak.models.lm.config import LmConfig
from nunatak.runtime.checkpoints.file import save_checkpoint
from nunatak.tasks.lm.task import LmTask


def save_lm(path, tokenizer, lm_type="rnn", seed=0):
    torch.manual_seed(seed)
    task = LmTask(LmConfig(lm_type=lm_type, hidden_dim=16, nhead=2), tokenizer).eval()
    torch.nn.init.normal_(task.model.embedding.weight)  # so that its scores differ widely
    save_checkpoint(path, {**task.description(), "model": task.model.state_dict()})
    return task.model


@torch.no_grad()
def sentence_score(lm, tokens):
    return lm(torch.tensor([[*tokens, 0]]), torch.tensor([len(tokens)])).item()


def save_gpt2(folder, context=16):
    """A GPT-2 whose tokens are characters."""
    from transformers import GPT2Config, GPT2LMHeadModel

    symbols = ["<|endoftext|>", "Ġ", *map(chr, range(33, 127))]
    torch.manual_seed(0)
    sizes = {"n_positions": context, "n_embd": 8, "n_layer": 1, "n_head": 2}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=len(symbols), **sizes, **ends, initializer_range=0.5)
    )
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({s: i for i, s in enumerate(symbols)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return model.eval(), symbols
