"""A transducer's stateless predictor and its joiner, with the shapes of icefall's weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.models.balancers import OFF, BalancingSchedule
from nunatak.models.config import PREDICTOR_GROUP, HeadsConfig
from nunatak.models.layers import ctc_output, length_mask
from nunatak.text.tokenizer import BLANK_ID, UNKNOWN_ID

BEFORE_START = -1  # In the predictor's context, this is a place before the first token.
# Greedy search scores so many frames at once. A GPU is bound by launches, and a CPU by the joiner.
_GREEDY_WINDOW = {"cuda": 16, "cpu": 4}


class Transducer(nn.Module):
    """Scores the next token from one frame of the encoder and the tokens just before it."""

    def __init__(
        self, encoder_dim: int, vocab_size: int, config: HeadsConfig, *, has_balancers: bool = False
    ) -> None:
        super().__init__()
        self.context_size, dim = config.context_size, config.decoder_dim
        self.embedding = nn.Embedding(vocab_size, dim)
        self.mix_context: nn.Conv1d | None = None
        if self.context_size > 1:
            groups = dim // PREDICTOR_GROUP
            self.mix_context = nn.Conv1d(dim, dim, self.context_size, groups=groups, bias=False)
        self.project_frames = nn.Linear(encoder_dim, config.joiner_dim)
        self.project_context = nn.Linear(dim, config.joiner_dim)
        self.output = ctc_output(config.joiner_dim, vocab_size)  # Most of its steps are blanks too.
        # The sum of these two is the simple joiner, by which the loss chooses what to prune.
        self.simple_frames = nn.Linear(encoder_dim, vocab_size)
        self.simple_context = ctc_output(dim, vocab_size)
        self.balancing = BalancingSchedule() if has_balancers else None

    def first_context(self, rows: int, device: torch.device) -> Tensor:
        """The (rows, context_size) tokens from which a transcript's first token is predicted."""
        blank = torch.full((rows, 1), BLANK_ID, device=device)
        return F.pad(blank, (self.context_size - 1, 0), value=BEFORE_START)

    def read_tokens(self, tokens: Tensor) -> Tensor:
        """Map (rows, n) to (rows, n - context_size + 1, decoder_dim), one for each full context."""
        x = self.embedding(tokens.clamp(min=0)) * (tokens != BEFORE_START)[:, :, None]
        of_inputs = of_outputs = OFF
        if self.training and self.balancing is not None:
            # Padding is blanks, so only the blank before a first token counts.
            is_token = tokens[:, :, None] > BLANK_ID
            is_real = is_token | F.pad(is_token[:, 1:], (0, 0, 0, 1))
            of_inputs = self.balancing(0.0, is_real)  # The predictor's limits are constant.
            of_outputs = of_inputs._replace(is_real=is_real[:, self.context_size - 1 :])
        x = of_inputs.balance(x, "predictor")
        if self.mix_context is None:
            return x
        x = F.relu(self.mix_context(x.transpose(1, 2))).transpose(1, 2)
        return of_outputs.balance(x, "predictor")

    def predict(self, context: Tensor) -> Tensor:
        """Map tokens (rows, context_size) to (rows, joiner_dim)."""
        return self.project_context(self.read_tokens(context)[:, 0])

    def join(self, frame: Tensor, predicted: Tensor) -> Tensor:
        """Return logits over the vocabulary, from the outputs of `project_frames` and `predict`."""
        return self.output((frame + predicted).tanh())

    def next_token(self, frame: Tensor, predicted: Tensor, blank_penalty: float) -> Tensor:
        """Return the log-probabilities that a search goes by, with the blank's logit lowered."""
        logits = self.join(frame, predicted).float()
        if blank_penalty:
            logits[..., BLANK_ID] -= blank_penalty
        return logits.log_softmax(dim=-1)

    @torch.no_grad()
    def greedy_paths(
        self, hidden: Tensor, lengths: Tensor, context: Tensor, blank_penalty: float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take the likeliest token of every frame, given the tokens that were taken before it.

        Return each frame's token and its log-probability, both (rows, frames), and the context
        after the last frame. As in icefall, a frame has at most one token, and `<unk>` counts as a
        blank. So does padding.

        The context changes only at a label. So each turn of the loop scores a window of frames
        under one context, and moves each row past its first label, or past the whole window.
        """
        frames = self.project_frames(hidden.float())
        (rows, count, dim), device = frames.shape, frames.device
        width = _GREEDY_WINDOW["cpu" if frames.is_cpu else "cuda"]
        ends, window = (
            lengths.to(device, non_blocking=True)[:, None],
            torch.arange(width, device=device),
        )
        # Windows reach past the end. What they write beyond a label, the next turn overwrites.
        frames = F.pad(frames, (0, 0, 0, width))
        tokens = ends.new_zeros(rows, count + width)
        scores = torch.zeros_like(tokens, dtype=torch.float32)  # Under autocast, frames are not.
        at = torch.zeros_like(ends)  # (rows, 1): each row's next frame
        # The host reads how much is left, and then takes the fewest turns that could finish it.
        while left := int((ends - at).max()):
            for _ in range(math.ceil(left / width)):
                places = at + window
                seen = frames.gather(1, places[:, :, None].expand(-1, -1, dim))
                log_probs = self.next_token(seen, self.predict(context)[:, None], blank_penalty)
                score, token = log_probs.max(dim=-1)
                token = token * ((places < ends) & (token != UNKNOWN_ID))  # The blank's id is 0.
                tokens.scatter_(1, places, token)
                scores.scatter_(1, places, score)
                emits, first = (token != BLANK_ID).max(dim=1, keepdim=True)
                moved = torch.cat([context[:, 1:], token.gather(1, first)], dim=1)
                context = moved.where(emits, context)
                at = (at + (first + 1).where(emits, width)).minimum(ends)
        scores = scores[:, :count].where(length_mask(ends[:, 0], count), 0)
        return tokens[:, :count], scores, context
