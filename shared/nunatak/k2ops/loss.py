"""The CTC loss, computed by k2."""

import k2
import torch
from torch import Tensor

# k2 drops alignments this far below the best. Its usual 10 is a visible error in an untrained
# model's loss; this keeps all that float32 can represent.
_OUTPUT_BEAM = 1e4


def ctc_loss(log_probs: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
    """Return the losses, (batch,). One is infinite, with no gradient, if no alignment fits.

    `log_probs` is (batch, frames, vocabulary) with blank 0, and `targets` is (batch, tokens),
    padded. Both lengths are (batch,), on the CPU, in any order.
    """
    device = log_probs.device
    # k2 wants the longest first, and refuses an utterance with no frames.
    durations, order = lengths.clamp(min=1).sort(descending=True)
    segments = torch.stack([order, torch.zeros_like(order), durations.long()], dim=1).int()
    rows, sizes = targets.tolist(), target_lengths.tolist()
    graphs = k2.ctc_graph([rows[i][: sizes[i]] for i in order.tolist()], device=device)
    frames = k2.DenseFsaVec(log_probs.float(), segments)
    losses = k2.ctc_loss(graphs, frames, output_beam=_OUTPUT_BEAM, reduction="none")
    without_frames = torch.where(target_lengths == 0, 0.0, float("inf")).to(device)
    return torch.where(lengths.to(device) > 0, losses[order.argsort().to(device)], without_frames)
