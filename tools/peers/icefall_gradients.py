"""A training step of our Zipformer transducer and of icefall's, with the random gates fixed."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from icefall_models import IcefallZipformer, import_zipformer
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nunatak.models.asr.assembly import attach_heads
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.zipformer import regularizers
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.models.encoders.zipformer.encoder import Zipformer
from nunatak.models.heads.config import LossConfig
from nunatak.models.pretrained.icefall.zipformer import convert_weights
from nunatak.text.tokenizer import SPECIAL_SYMBOLS
from nunatak.text.tokenizer.characters import CharTokenizer

VOCABULARY, BINS = 500, 80
HEADS = HeadsConfig(use_transducer=True, use_ctc=True)
_HIGH_DRAW = 0.999  # It keeps every row and channel, and opens our gates.


class IcefallModel(nn.Module):
    """icefall's encoder, predictor and CTC output, under the names of its checkpoints."""

    def __init__(self, checkout: Path, config: ZipformerConfig) -> None:
        super().__init__()
        self.whole = [IcefallZipformer(config, BINS, str(checkout))]  # A list hides its names.
        self.encoder_embed, self.encoder = self.whole[0].encoder_embed, self.whole[0].encoder
        self.decoder = import_zipformer(checkout)["decoder"].Decoder(
            VOCABULARY, HEADS.decoder_dim, blank_id=0, context_size=HEADS.context_size
        )
        self.ctc_output = nn.Sequential(nn.Identity(), nn.Linear(self.whole[0].dim, VOCABULARY))

    def loss(self, features: Tensor, tokens: Tensor, step: int) -> Tensor:
        self.whole[0].set_batch_count(step)
        hidden, _ = self.whole[0](features, torch.full((len(features),), features.size(1)))
        return _loss(self.ctc_output(hidden), self.decoder(F.pad(tokens, (1, 0))), tokens)


def our_loss(model: Any, features: Tensor, tokens: Tensor, step: int) -> Tensor:
    model.encoder.follow_training(torch.tensor(float(step)), 0)
    logits = model.predict(features, torch.full((len(features),), features.size(1))).logits
    history = torch.cat([model.transducer.first_context(len(tokens), tokens.device), tokens], dim=1)
    return _loss(logits, model.transducer.read_tokens(history), tokens)


def _loss(logits: Tensor, predicted: Tensor, tokens: Tensor) -> Tensor:
    """CTC, and a stand-in for the transducer's loss, which icefall computes with k2."""
    frames, counts = (torch.full((len(each),), each.size(1)) for each in (logits, tokens))
    log_probs = logits.log_softmax(dim=-1).transpose(0, 1)
    ctc = F.ctc_loss(log_probs, tokens, frames, counts, reduction="sum")
    return ctc + predicted.cos().sum()


def _batch(rows: int, frames: int) -> tuple[Tensor, Tensor]:
    """The rows are equally long, because icefall counts padding in its statistics."""
    return 3 * torch.randn(rows, frames, BINS) - 5, torch.randint(3, VOCABULARY, (rows, 12))


@contextlib.contextmanager
def _fixed_gates(checkout: Path) -> Iterator[None]:
    """Every Balancer, Whiten and parameter limit applies, and nothing is dropped or skipped."""
    modules, full = import_zipformer(checkout), torch.full

    def high(*shape: int | tuple[int, ...], **_: object) -> Tensor:
        return full(shape[0] if isinstance(shape[0], tuple) else shape, _HIGH_DRAW)  # type: ignore[arg-type]

    with (
        mock.patch.object(torch, "rand", high),
        mock.patch.object(torch, "rand_like", lambda x: high(x.shape)),
        mock.patch.object(F, "dropout", lambda x, p, training: x / (1 - p)),
        mock.patch.object(regularizers, "_RETURN_FACTOR", -1.0),  # Ours is the mean of -1 and 1.
        # icefall's gates open on a low draw, and it skips modules on a low draw too.
        mock.patch.object(modules["scaling"], "random", SimpleNamespace(random=lambda: 0.01)),
        mock.patch.object(
            modules["zipformer"],
            "random",
            SimpleNamespace(random=lambda: _HIGH_DRAW, choice=lambda choices: choices[0]),
        ),
    ):
        yield


def _new_model(config: ZipformerConfig) -> nn.Module:
    tokenizer = CharTokenizer([*SPECIAL_SYMBOLS, *map(str, range(VOCABULARY))][:VOCABULARY])
    return attach_heads(Zipformer(config, BINS), HEADS, [tokenizer], LossConfig(), {})


def _our_model(theirs: IcefallModel, config: ZipformerConfig) -> nn.Module:
    ours = _new_model(config)
    ours.load_state_dict(ours.state_dict() | convert_weights(theirs.state_dict()))
    return ours


def compare_gradients(checkout: Path, config: ZipformerConfig, step: int) -> float:
    """Return the largest relative difference between a parameter's two gradients."""
    torch.manual_seed(step)
    theirs = IcefallModel(checkout, config)
    with torch.no_grad():
        for parameter in theirs.parameters():  # Many start at zero, which would hide a mistake.
            parameter.add_(0.02 * torch.randn_like(parameter))
    batch, largest, worst = _batch(2, 327), {}, ""
    with _fixed_gates(checkout):
        theirs.loss(*batch, step).backward()
        wanted = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
        wanted = convert_weights(wanted)
        for balancers in (True, False):
            ours = _our_model(theirs, replace(config, balancers=balancers))
            our_loss(ours, *batch, step).backward()
            found = {name: p.grad for name, p in ours.named_parameters() if p.grad is not None}
            differences = [(found[n] - g).norm() / g.norm() for n, g in wanted.items()]
            largest[balancers] = float(torch.stack(differences).max())
            worst = worst or list(wanted)[torch.stack(differences).argmax()]
    print(
        f"causal={config.causal}, step {step}: the largest relative difference among "
        f"{len(wanted)} gradients is {largest[True]:.1e}, in {worst}. Without --balancers it "
        f"is {largest[False]:.1e}."
    )
    return largest[True]


class _OperatorCount(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, kernel, _types, arguments=(), options=None):  # type: ignore[no-untyped-def]
        self.count += not kernel.is_view
        return kernel(*arguments, **(options or {}))


def _cost(loss: Callable[[], Tensor], repeats: int = 5) -> str:
    loss().backward()
    with _OperatorCount() as operators:
        loss().backward()
    started = time.process_time()
    for _ in range(repeats):
        loss().backward()
    return f"{(time.process_time() - started) / repeats:.2f} CPU s, {operators.count} operators"


def measure_cost(step: int = 20_000) -> None:
    """Print what a forward and backward pass of the medium size costs, on 20 s of audio."""
    batch = _batch(2, 1000)
    for balancers in (False, True):
        ours = _new_model(ZipformerConfig(balancers=balancers))
        print(f"--balancers {balancers}: {_cost(lambda m=ours: our_loss(m, *batch, step))}")  # type: ignore[misc]
