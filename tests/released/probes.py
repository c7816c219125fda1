"""The only two places where the tests of this folder reach into the library.

Adapt these two functions when the library's modules move. `make_fixtures.py` does not run this
file: it has the release's versions of them in `record_format_1.py`.
"""

import torch

from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task


def read_weights(path):
    """All tensors of a checkpoint's model, in any order and without their names."""
    return list(load_checkpoint(path)["model"].values())


@torch.no_grad()
def model_outputs(path, features, lengths, tokens, token_counts):
    """The CTC log-probabilities of the real frames, and the attention decoder's losses or None.

    They have the shapes (frames of all rows, vocabulary) and (rows,).
    """
    model = load_task(load_checkpoint(path), path, AsrTask).model
    encoded = model(features, lengths)
    if model.decoder is None:
        return encoded.log_probs[encoded.mask], None
    losses = -model.heads["attention"].score(encoded.hidden, encoded.mask, tokens, token_counts)
    return encoded.log_probs[encoded.mask], losses
