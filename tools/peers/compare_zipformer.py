#!/usr/bin/env python3
"""Compare our Zipformer with the one in an icefall checkout, whose code is imported and run.

  tools/peers/compare_zipformer.py CHECKOUT outputs
  tools/peers/compare_zipformer.py CHECKOUT gradients
  tools/peers/compare_zipformer.py CHECKOUT cost
  tools/peers/compare_zipformer.py CHECKOUT train --work-dir W --encoder zipformer [FLAGS]

`outputs` imports random weights of the medium size, and compares the outputs on single utterances.
`gradients` compares a training step's, with Balancer and Whiten applied everywhere, at three points
of their schedules. `cost` measures our step with and without them.
`train` is LibriSpeech's train.py with icefall's encoder in place of ours. The same flags then give
both encoders the same cuts, steps and optimiser.
"""

import functools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from icefall_gradients import compare_gradients, measure_cost
from icefall_models import IcefallZipformer

import nunatak
from nunatak.data.batching.batch import Batch
from nunatak.errors import report_errors
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.models.pretrained.icefall.checkpoint import convert_checkpoint
from nunatak.models.pretrained.icefall.config import ImportConfig
from nunatak.recipe.find import find_recipe, load_datamodule
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.base import Evaluation
from nunatak.tasks.loading import load_task
from nunatak.text.tokenizer import SPECIAL_SYMBOLS

TOLERANCE, VOCABULARY, BINS = 1e-3, 500, 80
GRADIENT_TOLERANCE = 1e-2  # It is relative, and a scalar's gradient is a sum that nearly cancels.
FRAMES = (9, 40, 333, 1002)
_SHORTEST_INPUT = 9  # icefall's front end cannot take fewer frames.


@torch.no_grad()
def compare_outputs(checkout: Path, config: ZipformerConfig, folder: Path) -> float:
    """Return the largest difference in the encoder's output or in a log-probability."""
    torch.manual_seed(0)
    theirs = IcefallZipformer(config, BINS, str(checkout)).eval()
    output = torch.nn.Linear(theirs.dim, VOCABULARY)
    for parameter in theirs.parameters():  # Many start at zero, which would hide a mistake.
        parameter.add_(0.02 * torch.randn_like(parameter))
    weights = theirs.state_dict() | output.state_dict(prefix="ctc_output.1.")
    torch.save({"model": weights}, folder / "pretrained.pt")
    symbols = [*SPECIAL_SYMBOLS, *(chr(ord("一") + n) for n in range(VOCABULARY))][:VOCABULARY]
    lines = [f"{symbol} {number}\n" for number, symbol in enumerate(symbols)]
    (folder / "tokens.txt").write_text("".join(lines), encoding="utf-8")
    state = convert_checkpoint(folder / "pretrained.pt", folder, ImportConfig(tail_frames=0))
    ours = load_task(state, folder, AsrTask).model
    if config.causal:
        ours.encoder.limit_context(*config.chunk_size, *config.left_context_frames)  # type: ignore[union-attr, operator]

    differences = []
    for frames in FRAMES:
        features, lengths = 3 * torch.randn(1, frames, BINS) - 5, torch.tensor([frames])
        hidden, found = theirs(features, lengths)[0], ours(features, lengths)
        differences.append((found.hidden - hidden).abs().max())
        differences.append((found.log_probs - output(hidden).log_softmax(dim=-1)).abs().max())
    counts = [sum(p.numel() for p in model.parameters()) for model in (theirs, output, ours)]
    largest = float(torch.stack(differences).max())
    print(
        f"causal={config.causal}: icefall has {counts[0] + counts[1]:,} parameters and ours "
        f"{counts[2]:,}. The largest difference is {largest:.1e}."
    )
    return largest


class WithLongFillers(nunatak.AsrTask):
    """A filler has one frame, which is too few for icefall. It weighs nothing at any length."""

    def _padded(self, batch: Batch) -> Batch:
        missing = max(0, _SHORTEST_INPUT - batch.features.size(1))
        return replace(
            batch,
            features=torch.nn.functional.pad(batch.features, (0, 0, 0, missing)),
            feature_lengths=batch.feature_lengths.clamp(min=_SHORTEST_INPUT),
        )

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        return super().forward(self._padded(batch))

    def evaluate(self, batch: Batch) -> Evaluation:
        return super().evaluate(self._padded(batch))


def build(checkout: Path, run: nunatak.Run) -> nunatak.Trainer:
    corpus = nunatak.AsrCorpus(run)
    run.options_read.add("encoder")
    encoder = IcefallZipformer(run[ZipformerConfig], corpus.features.width, str(checkout))
    heads, loss = run[nunatak.HeadsConfig], run[nunatak.LossConfig]
    task = WithLongFillers(encoder, corpus.tokenizers(encoder), corpus.features, heads, loss)
    data = nunatak.PlannedData(
        corpus.train_sources(), corpus.valid_cuts, corpus.transforms(), task, run
    )
    optimizer = nunatak.make_optimizer(task, run[nunatak.OptimizerConfig])
    return nunatak.Trainer(
        task, data, optimizer, nunatak.Schedule(run[nunatak.ScheduleConfig]), run
    )


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[2] not in ("outputs", "gradients", "cost", "train"):
        print(__doc__)
        sys.exit(0 if {"-h", "--help"} & set(sys.argv) else 2)
    checkout = Path(sys.argv[1]).resolve()
    if sys.argv[2] == "train":
        module = load_datamodule(find_recipe("librispeech"))
        nunatak.train_main(module, __doc__, sys.argv[3:], build=functools.partial(build, checkout))
    causal = ZipformerConfig(causal=True, chunk_size=(16,), left_context_frames=(64,))
    if sys.argv[2] == "cost":
        measure_cost()
        return
    if sys.argv[2] == "gradients":
        cases = (
            (ZipformerConfig(), 0),
            (replace(causal, tail_frames=0), 3000),
            (ZipformerConfig(), 30_000),
        )
        found = [compare_gradients(checkout, *case) for case in cases]
    else:
        with tempfile.TemporaryDirectory() as folder:
            found = [
                compare_outputs(checkout, c, Path(folder)) for c in (ZipformerConfig(), causal)
            ]
    tolerance = GRADIENT_TOLERANCE if sys.argv[2] == "gradients" else TOLERANCE
    if not all(difference < tolerance for difference in found):
        sys.exit(f"error: the {sys.argv[2]} differ by more than {tolerance}.")


if __name__ == "__main__":
    with report_errors():
        main()
