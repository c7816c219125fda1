"""The RNN-T head: a stateless predictor and a joiner, with the shapes of icefall's weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.data.batching.batch import Batch
from nunatak.models.balancers import OFF, BalancingSchedule
from nunatak.models.base import Predictions
from nunatak.models.config import PREDICTOR_GROUP, HeadsConfig
from nunatak.models.heads.base import Head, OnnxExport, OnnxStep
from nunatak.models.heads.config import LossConfig
from nunatak.models.heads.transducer_loss import TransducerLoss
from nunatak.models.layers import ctc_output, length_mask
from nunatak.text.tokenizer import Tokenizer

BEFORE_START = -1  # Pads the predictor's context before the first token.
# Frames that greedy search scores at once. A GPU is bound by launches, and a CPU by the joiner.
_GREEDY_WINDOW = {"cuda": 16, "cpu": 4}


class Transducer(Head):
    """Scores the next token from one frame of the encoder and the tokens just before it."""

    name = "transducer"

    def __init__(
        self,
        config: HeadsConfig,
        encoder_dim: int,
        tokenizer: Tokenizer,
        loss: LossConfig,
        *,
        has_balancers: bool = False,
    ) -> None:
        super().__init__(config, {"pruned": 1.0, "simple": loss.simple_loss_scale})
        vocab_size, self.blank_id, self.unk_id = (
            tokenizer.vocab_size,
            tokenizer.blank_id,
            tokenizer.unk_id,
        )
        self.kernels = {"transducer": False}  # See `kernels.switch`.
        self._loss = TransducerLoss(loss)
        self.context_size, dim = config.context_size, config.decoder_dim
        self.embedding = nn.Embedding(vocab_size, dim)
        self.mix_context: nn.Conv1d | None = None
        if self.context_size > 1:
            groups = dim // PREDICTOR_GROUP
            self.mix_context = nn.Conv1d(dim, dim, self.context_size, groups=groups, bias=False)
        self.project_frames = nn.Linear(encoder_dim, config.joiner_dim)
        self.project_context = nn.Linear(dim, config.joiner_dim)
        self.output = ctc_output(config.joiner_dim, vocab_size, self.blank_id)  # Mostly blanks too.
        # The sum of these two is the simple joiner, by which the loss chooses what to prune.
        self.simple_frames = nn.Linear(encoder_dim, vocab_size)
        self.simple_context = ctc_output(dim, vocab_size, self.blank_id)
        self.balancing = BalancingSchedule() if has_balancers else None

    def first_context(self, rows: int, device: torch.device) -> Tensor:
        """The (rows, context_size) tokens from which a transcript's first token is predicted."""
        blank = torch.full((rows, 1), self.blank_id, device=device)
        return F.pad(blank, (self.context_size - 1, 0), value=BEFORE_START)

    def read_tokens(self, tokens: Tensor) -> Tensor:
        """Map (rows, n) to (rows, n - context_size + 1, decoder_dim), one for each full context."""
        x = self.embedding(tokens.clamp(min=0)) * (tokens != BEFORE_START)[:, :, None]
        of_inputs = of_outputs = OFF
        if self.training and self.balancing is not None:
            # Padding is blanks, so only the blank before a first token counts.
            is_token = ((tokens != self.blank_id) & (tokens != BEFORE_START))[:, :, None]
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
        """Log-probabilities for a search, with the blank penalty applied."""
        logits = self.join(frame, predicted).float()
        if blank_penalty:
            logits[..., self.blank_id] -= blank_penalty
        return logits.log_softmax(dim=-1)

    @torch.no_grad()
    def greedy_paths(
        self, hidden: Tensor, lengths: Tensor, context: Tensor, blank_penalty: float = 0.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Batched greedy search.

        Return each frame's token and its log-probability, both (rows, frames), and the context
        after the last frame. As in icefall, a frame has at most one token, and `<unk>` counts as a
        blank. So does padding.

        The context changes only at a label. So each iteration scores a window of frames
        under one context, and moves each row past its first label, or past the whole window.
        """
        frames = self.project_frames(hidden.float())
        (rows, count, dim), device = frames.shape, frames.device
        width = _GREEDY_WINDOW["cpu" if frames.is_cpu else "cuda"]
        ends, window = (
            lengths.to(device, non_blocking=True)[:, None],
            torch.arange(width, device=device),
        )
        # Windows reach past the end. What they write beyond a label, the next iteration overwrites.
        frames = F.pad(frames, (0, 0, 0, width))
        tokens = ends.new_full((rows, count + width), self.blank_id)
        scores = torch.zeros_like(tokens, dtype=torch.float32)  # Under autocast, frames are not.
        at = torch.zeros_like(ends)  # (rows, 1): each row's next frame
        # One host sync, then the fewest iterations that could finish the longest row.
        while left := int((ends - at).max()):
            for _ in range(math.ceil(left / width)):
                places = at + window
                seen = frames.gather(1, places[:, :, None].expand(-1, -1, dim))
                log_probs = self.next_token(seen, self.predict(context)[:, None], blank_penalty)
                score, token = log_probs.max(dim=-1)
                token = token.where((places < ends) & (token != self.unk_id), self.blank_id)
                tokens.scatter_(1, places, token)
                scores.scatter_(1, places, score)
                emits, first = (token != self.blank_id).max(dim=1, keepdim=True)
                moved = torch.cat([context[:, 1:], token.gather(1, first)], dim=1)
                context = moved.where(emits, context)
                at = (at + (first + 1).where(emits, width)).minimum(ends)
        scores = scores[:, :count].where(length_mask(ends[:, 0], count), 0)
        return tokens[:, :count], scores, context

    def greedy_search(self, predicted: Predictions, lengths: Tensor) -> list[list[int]]:
        context = self.first_context(len(lengths), predicted.hidden.device)
        paths = self.greedy_paths(predicted.hidden, lengths, context)[0].cpu()
        return [path[path != self.blank_id].tolist() for path in paths]

    def losses(self, batch: Batch, predicted: Predictions, lengths: Tensor) -> dict[str, Tensor]:
        inputs = predicted.hidden, batch.tokens, lengths, batch.token_lengths
        losses = self._loss(self, *inputs, use_kernel=self.kernels["transducer"])
        if self.zero_infinity:
            return {name: x.masked_fill(x.isposinf(), 0) for name, x in losses.items()}
        return losses

    def ramps(self, step: Tensor) -> dict[str, Tensor]:
        """The pruning bounds mean little until the simple joiner has learned to align."""
        config = self._loss.config
        if not config.transducer_warmup_steps:
            return {}
        progress = (step / config.transducer_warmup_steps).clamp(max=1)
        simple = progress + (1 - progress) / config.simple_loss_scale
        return {"simple": simple, "pruned": 0.1 + 0.9 * progress}

    def export(self) -> OnnxExport:
        vocab_size, generator = self.output.out_features, torch.Generator().manual_seed(0)

        def contexts(rows: int) -> dict[str, Tensor]:
            tokens = torch.randint(vocab_size, (rows - 1, self.context_size), generator=generator)
            return {"y": torch.cat([self.first_context(1, tokens.device), tokens])}

        @torch.no_grad()
        def pairs(rows: int) -> dict[str, Tensor]:
            frames = torch.randn(rows, self.output.in_features, generator=generator)
            return {"encoder_out": frames, "decoder_out": self.predict(contexts(rows)["y"])}

        sizes = {"vocab_size": vocab_size, "context_size": self.context_size}
        call = (
            'from_transducer(encoder="encoder.onnx", decoder="decoder.onnx", joiner="joiner.onnx"'
        )
        return OnnxExport(
            name="encoder",
            outputs=("encoder_out", "encoder_out_lens"),
            read=lambda outputs: self.project_frames(outputs["hidden"]),
            model_types={"features": "zipformer2", "chunks": "conformer"},
            sherpa_calls={"features": call, "chunks": call},
            steps=[
                OnnxStep("decoder", self.predict, contexts, "decoder_out", sizes, False),
                OnnxStep("joiner", self.join, pairs, "logit", sizes, True),
            ],
            gives_tokens=False,
        )
