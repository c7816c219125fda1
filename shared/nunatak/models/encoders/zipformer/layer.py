"""One Zipformer block, as in figure 2 of the paper."""

import torch
from torch import Tensor, nn

from nunatak.models.balancers import Balancing
from nunatak.models.encoders.zipformer.attention import (
    AttentionWeights,
    NonlinearAttention,
    SelfAttention,
)
from nunatak.models.encoders.zipformer.config import StackSizes
from nunatak.models.encoders.zipformer.context import Context
from nunatak.models.encoders.zipformer.convolution import ConvolutionModule
from nunatak.models.encoders.zipformer.parts import BiasNorm, Bypass, small_linear, swoosh_l
from nunatak.models.encoders.zipformer.regularizers import Rates, drop_channels, kept_rows


class FeedForward(nn.Module):
    """Two linear layers with SwooshL between them."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.project_in = nn.Linear(dim, hidden_dim)
        self.project_out = small_linear(hidden_dim, dim, 0.1)

    def forward(self, x: Tensor, rates: Rates | None, balancing: Balancing) -> Tensor:
        x = swoosh_l(balancing.balance(self.project_in(x), "hidden"))
        x = self.project_out(x if rates is None else drop_channels(x, rates.dropout))
        return balancing.whiten(x, "feed_forward_output")


def _add(x: Tensor, change: Tensor, kept: Tensor | None) -> Tensor:
    """A residual connection, which leaves out the change in the rows that are not `kept`."""
    return x + (change if kept is None else change * kept.to(change.dtype))


class ZipformerLayer(nn.Module):
    """About two Conformer layers' worth of modules, which share one set of attention weights."""

    def __init__(self, sizes: StackSizes, pos_dim: int, *, is_causal: bool) -> None:
        super().__init__()
        dim, hidden_dim, kernel = sizes.encoder_dim, sizes.feedforward_dim, sizes.cnn_module_kernel
        self.attention_weights = AttentionWeights(sizes, pos_dim)
        self.feed_forward_in = FeedForward(dim, hidden_dim * 3 // 4)
        self.nonlinear_attention = NonlinearAttention(dim)
        self.first_attention = SelfAttention(sizes)
        self.first_convolution = ConvolutionModule(dim, kernel, is_causal=is_causal)
        self.feed_forward_middle = FeedForward(dim, hidden_dim)
        self.middle_bypass = Bypass(dim)
        self.second_attention = SelfAttention(sizes)
        self.second_convolution = ConvolutionModule(dim, kernel, is_causal=is_causal)
        self.feed_forward_out = FeedForward(dim, hidden_dim * 5 // 4)
        self.norm = BiasNorm(dim)
        self.bypass = Bypass(dim)
        # icefall's layer has this vector and never reads it. It is kept, frozen, so that icefall's
        # checkpoints load whole and a model of the same sizes has the same number of parameters.
        self.unused_scale = nn.Parameter(torch.full((dim,), 0.5), requires_grad=False)

    def forward(
        self, x: Tensor, context: Context, rates: Rates | None, kept: Tensor | None
    ) -> Tensor:
        """`x` is (rows, frames, dim). In training, the rows that are not `kept` skip the layer."""

        def keep_mixing() -> Tensor | None:
            return None if rates is None else kept_rows(x, rates.skip_mixing)

        def keep_feed_forward() -> Tensor | None:
            return None if rates is None else kept_rows(x, rates.skip_feed_forward)

        balancing = context.balancing
        weights, attends = self.attention_weights(x, context, rates), keep_mixing()
        y = x + self.feed_forward_in(x, rates, balancing)
        y = _add(y, self.nonlinear_attention(y, weights, context, rates), attends)
        y = _add(y, self.first_attention(y, weights, context), attends)
        y = _add(y, self.first_convolution(y, context), keep_mixing())
        change = self.feed_forward_middle(y, rates, balancing)
        y = _add(y, balancing.balance(change, "middle_feed_forward"), keep_feed_forward())
        y = self.middle_bypass(x, y, rates)
        y = _add(y, self.second_attention(y, weights, context), attends)
        y = _add(y, self.second_convolution(y, context), keep_mixing())
        change = self.feed_forward_out(y, rates, balancing)
        y = _add(y, balancing.balance(change, "last_feed_forward"), keep_feed_forward())
        y = self.bypass(x, self.norm(balancing.balance(y, "before_norm")), rates, kept)
        return balancing.whiten(balancing.balance(y, "layer_output"), "layer_output")
