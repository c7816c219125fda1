"""Aligns recordings with their texts, and refuses a text that belongs to other audio."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nunatak.checkpoints.file import load_checkpoint
from nunatak.config import Settings
from nunatak.decoding.config import SearchConfig
from nunatak.decoding.ctc.searches import BestPath
from nunatak.decoding.model import load_model
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError
from nunatak.pretrained.huggingface import local_checkpoint
from nunatak.transcribe.align.alignment import Alignment, LeftOut
from nunatak.transcribe.align.heard import Heard, Listener
from nunatak.transcribe.align.matching import Matching
from nunatak.transcribe.align.spelling import Speller
from nunatak.transcribe.align.text import WrittenWord, read_written
from nunatak.transcribe.config import AlignConfig, RecognizerConfig

# A text belongs to a recording if at least this share of one of the two matches the other.
_LEAST_MATCHING_SHARE = 0.1
_LEAST_WRITABLE_SHARE = 0.5


class Aligner:
    """A CTC model that aligns. `settings` has the groups of `ALIGNER_GROUPS`."""

    def __init__(self, checkpoint: Path, settings: Settings) -> None:
        self.windows, self._config = settings[RecognizerConfig], settings[AlignConfig]
        path, device = local_checkpoint(checkpoint), pick_device(Placement(), self.windows.device)
        self.model = load_model(load_checkpoint(path), path, device, settings, self.windows.recipe)
        if "ctc" not in self.model.task.model.heads:
            raise UserError(
                f"{path} has no CTC output, which aligning needs. Use another model, or train "
                "this one with --use-ctc true."
            )
        self.search, self.speller = (
            BestPath(self.model, SearchConfig()),
            Speller(self.model.tokenizer),
        )

    def align(self, audio: Path, text: Path) -> tuple[Alignment, list[LeftOut]]:
        words, seconds = read_written(text), self.model.frame_seconds
        self._check_writable(words, text)
        listener = Listener(audio, self.search, self.windows)
        heard = Heard.from_log_probs(listener.log_probs(), self.speller.is_silent)
        matching = Matching(heard, words, self.speller, seconds)
        alignment = Alignment(
            matching, words, listener.powers(), seconds, listener.duration, self._config
        )

        def heard_text(frames: range) -> str:
            path = heard.tokens[frames.start : frames.stop, 0]
            return self.model.tokenizer.decode(path[np.diff(path, prepend=-1) != 0].tolist())

        spoken, speech = np.count_nonzero(matching.starts >= 0), matching.is_speech.sum()
        written = 1 - matching.is_unwritten.sum() / max(1, speech)
        if not spoken or max(spoken / len(words), written) < _LEAST_MATCHING_SHARE:
            sample = heard_text(range(len(heard)))[:80]
            raise UserError(
                f"{text} does not belong to {audio}: only {spoken} of its {len(words)} words were "
                f"found there. The model hears {repr(sample) if sample else 'no speech'}. Check "
                "the pair, and that the model knows the language."
            )
        return alignment, list(alignment.left_out(heard_text))

    def _check_writable(self, words: Sequence[WrittenWord], text: Path) -> None:
        foreign = [word for word in words if not self.speller.tokens(word.text)]
        if len(foreign) > (1 - _LEAST_WRITABLE_SHARE) * len(words):
            raise UserError(
                f"{text}:{foreign[0].line}: the model cannot write {len(foreign)} of the "
                f"{len(words)} words, such as {foreign[0].text[:40]!r}. Use a model for this "
                "language and script, or spell out the numbers."
            )
