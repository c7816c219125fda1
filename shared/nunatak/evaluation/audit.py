"""Ranks utterances by their per-token loss under a model, to find label errors."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.data.batching.config import LoaderConfig
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.loader import BatchLoader
from nunatak.data.batching.plan import sorted_batches
from nunatak.data.index import CutIndex
from nunatak.decoding.model import AcousticModel, Outputs
from nunatak.decoding.search import Search
from nunatak.errors import UserError
from nunatak.logs import progress_bar
from nunatak.models.heads.config import LossConfig
from nunatak.models.heads.ctc import ctc_losses
from nunatak.models.heads.transducer_loss import TransducerLoss
from nunatak.text.asr_rules import change_case
from nunatak.text.tokenizer import Tokenizer

_MAX_OOV_RATE = 0.2
_TEXTS_SAMPLED = 500


class Audited(NamedTuple):
    """A row of audit.tsv, whose column names are these fields."""

    id: str
    part: str
    misfit: float  # loss in nats per token; infinite if the label is too long for the audio
    label: str
    heard: str  # the greedy hypothesis


def _label_encoder(
    cuts: CutIndex, tokenizer: Tokenizer, checkpoint: Path
) -> Callable[[str], list[int]]:
    """Return a function from a label to its tokens, in whichever letter case the model knows."""
    sample = list(islice(cuts.texts(), _TEXTS_SAMPLED))

    def oov_rate(case: Any) -> float:
        tokens = [t for text in sample for t in tokenizer.encode(change_case(text, case))]
        return tokens.count(tokenizer.unk_id) / max(1, len(tokens))

    case: Any = min(("keep", "upper", "lower"), key=oov_rate)
    if oov_rate(case) > _MAX_OOV_RATE:
        raise UserError(
            f"{checkpoint} cannot encode {oov_rate(case):.0%} of the tokens in {cuts}. Audit "
            "with a model of this language, such as one that was trained on these labels."
        )
    return lambda text: tokenizer.encode(change_case(text, case))


@torch.inference_mode()
def _losses(
    model: AcousticModel, outputs: Outputs, labels: Sequence[list[int]], loss: LossConfig
) -> Tensor:
    """Each label's CTC loss, or its transducer loss if the model has no CTC output."""
    tokens = pad_sequence([torch.tensor([*label, 0]) for label in labels], batch_first=True)
    tokens, counts = tokens.to(model.device), torch.tensor([*map(len, labels)])
    if "ctc" in model.task.model.heads:
        inputs = outputs["log_probs"], tokens, counts, model.tokenizer.blank_id
        return ctc_losses(*inputs, lengths=outputs.lengths, backend="torch", zero_infinity=False)
    if "transducer" not in model.task.model.heads:
        raise UserError(f"{model.path} has no CTC or RNN-T head. Audit with a model that has one.")
    head, hidden = model.task.model.heads["transducer"], outputs["hidden"].float()
    return TransducerLoss(loss)(head, hidden, tokens, outputs.lengths, counts)["pruned"]


def audit_part(
    part: str, cuts: CutIndex, search: Search, loader: LoaderConfig, loss: LossConfig
) -> Iterator[Audited]:
    """`loss` has the settings with which the model was trained."""
    model = search.model
    encode = _label_encoder(cuts, model.tokenizer, model.path)
    requests = sorted_batches(cuts.frames, round(loader.max_duration * FRAMES_PER_SECOND))
    dataset = SpeechDataset(cuts, model.task.features)
    with progress_bar(part, len(cuts), " cuts") as bar:
        for batch in BatchLoader(dataset, loader.num_workers, model.device).load(requests):
            if batch.unreadable:
                raise UserError(batch.unreadable[0])
            outputs = model.encode(batch, ("log_probs", "hidden"))
            labels = [encode(text) for text in batch.texts]
            losses = _losses(model, outputs, labels, loss).nan_to_num(math.inf, math.inf)
            misfits = losses.cpu().numpy() / np.maximum(1, [*map(len, labels)])
            rows = zip(batch.ids, misfits.tolist(), batch.texts, search(outputs), strict=True)
            for name, misfit, label, found in rows:
                yield Audited(name, part, round(max(0.0, misfit), 4), label, found[0].text)
            bar.update(len(labels))
