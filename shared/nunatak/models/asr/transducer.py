"""A transducer's stateless predictor and its joiner, with the shapes of icefall's weights."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

_CHANNELS_PER_GROUP = 4


@dataclass(frozen=True, kw_only=True)
class TransducerSizes:
    """The sizes of a transducer, under icefall's names."""

    decoder_dim: int  # This is the width of the predictor.
    joiner_dim: int
    context_size: int  # The predictor sees so many of the latest tokens.


class Transducer(nn.Module):
    """Scores the next token from one frame of the encoder and the tokens just before it."""

    def __init__(self, encoder_dim: int, vocab_size: int, sizes: TransducerSizes) -> None:
        super().__init__()
        self.sizes, dim = sizes, sizes.decoder_dim
        self.embedding = nn.Embedding(vocab_size, dim)
        self.mix_context: nn.Module | None = None
        if sizes.context_size > 1:
            groups = dim // _CHANNELS_PER_GROUP
            self.mix_context = nn.Conv1d(dim, dim, sizes.context_size, groups=groups, bias=False)
        self.project_frames = nn.Linear(encoder_dim, sizes.joiner_dim)
        self.project_context = nn.Linear(dim, sizes.joiner_dim)
        self.output = nn.Linear(sizes.joiner_dim, vocab_size)
        # The pruned loss (Kuang et al., 2022) uses these two. They keep an imported model whole.
        self.simple_frames = nn.Linear(encoder_dim, vocab_size)
        self.simple_context = nn.Linear(dim, vocab_size)

    def predict(self, context: Tensor) -> Tensor:
        """Map tokens (rows, context_size) to (rows, joiner_dim). -1 is a place before the start."""
        x = self.embedding(context.clamp(min=0)) * (context >= 0)[:, :, None]
        if self.mix_context is None:
            return self.project_context(x[:, 0])
        return self.project_context(F.relu(self.mix_context(x.transpose(1, 2)))[:, :, 0])

    def join(self, frame: Tensor, predicted: Tensor) -> Tensor:
        """Return logits (rows, vocabulary), from `project_frames` and `predict` of each row."""
        return self.output((frame + predicted).tanh())
