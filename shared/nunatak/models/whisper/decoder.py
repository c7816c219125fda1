"""Whisper's decoder, for whole sequences and for one token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.encoders.whisper import Attention
from nunatak.models.kernels.linear import Linear


@dataclass
class LayerCache:
    """One layer's keys and values, each (rows, heads, positions, head dimension)."""

    memory: tuple[Tensor, Tensor]  # of the encoder's output, with a row for each utterance
    past: tuple[Tensor, Tensor] | None = None  # of the tokens, with a row for each hypothesis


class _Layer(nn.Module):
    def __init__(self, dim: int, heads: int, feedforward_dim: int, dropout: float) -> None:
        super().__init__()
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(dim), Attention(dim, heads)
        self.encoder_attn_layer_norm, self.encoder_attn = nn.LayerNorm(dim), Attention(dim, heads)
        self.final_layer_norm = nn.LayerNorm(dim)
        self.fc1, self.fc2 = Linear(dim, feedforward_dim), Linear(feedforward_dim, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, memory: Tensor, bias: Tensor | None) -> Tensor:
        return self.step(x, LayerCache(self.encoder_attn.keys_and_values(memory)), bias)

    def step(
        self, x: Tensor, cache: LayerCache, bias: Tensor | None, queries: list[Tensor] | None = None
    ) -> Tensor:
        """`x` is one token of each hypothesis, or their first tokens. It extends `cache`.

        The cross-attention's queries are appended to `queries`.
        """
        normed = self.self_attn_layer_norm(x)
        keys, values = self.self_attn.keys_and_values(normed)
        if cache.past:
            keys, values = (
                torch.cat(p, dim=2) for p in zip(cache.past, (keys, values), strict=True)
            )
        attended = self.self_attn.attend(normed, keys, values, is_causal=cache.past is None)
        x, cache.past = x + self.dropout(attended), (keys, values)
        # An utterance's hypotheses are queries in one row, so they share its keys and values.
        normed = self.encoder_attn_layer_norm(x).view(len(cache.memory[0]), -1, x.size(2))
        if queries is not None:
            queries.append(self.encoder_attn.queries(normed))
        x = x + self.dropout(self.encoder_attn.attend(normed, *cache.memory, bias).view_as(x))
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))


@dataclass
class Cache:
    """The key-value cache of a search. An utterance's hypotheses are consecutive rows."""

    layers: list[LayerCache]
    bias: Tensor | None  # the encoder frames' additive mask
    length: int = 0  # tokens so far

    def fresh(self) -> "Cache":
        """A cache of the same utterances, with no tokens."""
        return Cache([LayerCache(layer.memory) for layer in self.layers], self.bias)

    def select(self, hypotheses: Tensor, utterances: Tensor | None = None) -> None:
        """Keep these hypotheses, in this order, and drop all but these utterances."""
        for layer in self.layers:
            if layer.past:
                layer.past = layer.past[0][hypotheses], layer.past[1][hypotheses]
            if utterances is not None:
                layer.memory = layer.memory[0][utterances], layer.memory[1][utterances]
        if utterances is not None and self.bias is not None:
            self.bias = self.bias[utterances]


class WhisperDecoder(nn.Module):
    """Predicts each token from the previous ones and the encoder's output.

    `alignment_heads` lists the (layer, head) whose cross-attention follows the speech. Searches
    never emit `suppressed`, which are the tokens of tags such as "[Music]".
    """

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        dropout: float,
        heads: int,
        feedforward_dim: int,
        num_layers: int,
        max_tokens: int,
        alignment_heads: Sequence[Sequence[int]],
        suppressed: Sequence[int],
    ) -> None:
        super().__init__()
        self.max_tokens, self.alignment_heads = max_tokens, alignment_heads
        self.suppressed = suppressed
        self.embed_tokens = nn.Embedding(vocab_size, dim)
        self.embed_positions = nn.Embedding(max_tokens, dim)
        self.layers: Any = nn.ModuleList(
            _Layer(dim, heads, feedforward_dim, dropout) for _ in range(num_layers)
        )
        self.layer_norm = nn.LayerNorm(dim)

    def _embed(self, tokens: Tensor, first: int) -> Tensor:
        places = torch.arange(first, first + tokens.size(1), device=tokens.device)
        return self.embed_tokens(tokens) + self.embed_positions(places)

    def forward(self, tokens: Tensor, memory: Tensor, bias: Tensor | None) -> Tensor:
        """The (rows, length, dim) states from which `logits` predicts each next token."""
        x = self._embed(tokens, 0)
        for layer in self.layers:
            x = layer(x, memory, bias)
        return self.layer_norm(x)

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embed_tokens.weight)

    def start(self, memory: Tensor, bias: Tensor | None) -> Cache:
        pairs = (layer.encoder_attn.keys_and_values(memory) for layer in self.layers)
        # Every step reads all of these, which is faster if each head's are contiguous.
        return Cache([LayerCache((k.contiguous(), v.contiguous())) for k, v in pairs], bias)

    def step(self, tokens: Tensor, cache: Cache, queries: list[Tensor] | None = None) -> Tensor:
        """Like `forward`, for the tokens that follow those in `cache`. See `_Layer.step`."""
        x = self._embed(tokens, cache.length)
        for layer, own in zip(self.layers, cache.layers, strict=True):
            x = layer.step(x, own, cache.bias, queries)
        cache.length += tokens.size(1)
        return self.layer_norm(x)
