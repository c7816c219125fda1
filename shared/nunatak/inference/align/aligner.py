"""Force-aligns recordings with their transcripts, and refuses a mismatched pair."""

from collections.abc import Sequence
from pathlib import Path

from nunatak.audio.channels import Channel
from nunatak.audio.windows import Sound, file_sound
from nunatak.config import Settings
from nunatak.decoding.ctc.searches import BestPath, with_ctc_timing
from nunatak.decoding.methods import CtcDecoding
from nunatak.decoding.model import load_model
from nunatak.dist import Placement, pick_device
from nunatak.errors import UserError
from nunatak.inference.align.alignment import Alignment
from nunatak.inference.align.emissions import Emissions, WindowedEncoder
from nunatak.inference.align.inputs.text import WrittenWord, read_written
from nunatak.inference.align.matching import Matching
from nunatak.inference.align.spelling import Speller
from nunatak.inference.transcribe.config import AlignConfig, RecognizerConfig
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint

# A transcript fits a recording if at least this fraction of either one matches the other.
_MIN_MATCHED = 0.1
_MIN_ENCODABLE = 0.5


class Aligner:
    """A CTC forced aligner. `settings` has the groups of `ALIGNER_GROUPS`."""

    def __init__(self, checkpoint: Path, settings: Settings) -> None:
        self.windows, self._config = settings[RecognizerConfig], settings[AlignConfig]
        path, device = local_checkpoint(checkpoint), pick_device(Placement(), self.windows.device)
        self.model = load_model(load_checkpoint(path), path, device, settings, self.windows.recipe)
        if "ctc" not in self.model.task.model.heads:
            raise UserError(
                f"{path} has no CTC output, which aligning needs. Use a CTC model, such as "
                "nvidia/parakeet-ctc-0.6b for English, or train one with --use-ctc true."
            )
        self.search, self.speller = (
            with_ctc_timing(BestPath(self.model, CtcDecoding())),
            Speller(self.model.tokenizer),
        )

    def align(self, audio: Path, text: Path) -> dict[int | None, Alignment]:
        """Align the text with each channel that holds speech of its own, or else under None."""
        words = read_written(text)
        self._check_encodable(words, text)
        wanted = self.windows.wanted_channel
        with file_sound(str(audio)) as sound:
            found = {c: self._align_channel(sound, c, words) for c in sound.channels(wanted)}
        if not any(alignment.spoken().any() for alignment in found.values()):
            matching = next(iter(found.values())).matching
            sample = matching.greedy_text(range(len(matching.is_speech)))[:80]
            raise UserError(
                f"{text} does not belong to {audio}: too few of its {len(words)} words were "
                f"found there. The greedy hypothesis is {repr(sample) if sample else 'empty'}. "
                "Check the pair, and that the model knows the language."
            )
        is_named = wanted is not None or len(found) > 1
        return {c if is_named and c != "mix" else None: each for c, each in found.items()}

    def _align_channel(
        self, sound: Sound, channel: Channel, words: Sequence[WrittenWord]
    ) -> Alignment:
        encoder = WindowedEncoder(sound, channel, self.search, self.windows)
        emissions = Emissions.from_log_probs(encoder.log_probs(), self.speller.is_silent)
        matching = Matching(emissions, words, self.speller, self.model.frame_seconds)
        alignment = Alignment(matching, encoder.powers(), encoder.duration, self._config)
        written = 1 - matching.is_unwritten.sum() / max(1, matching.is_speech.sum())
        if max(alignment.spoken().mean(), written) < _MIN_MATCHED:
            for run in matching.runs():  # These have matched by chance.
                matching.drop(run)
            alignment.segments.clear()
        return alignment

    def _check_encodable(self, words: Sequence[WrittenWord], text: Path) -> None:
        words = [word for word in words if not word.is_aside]
        oov = [word for word in words if not self.speller.tokens(word.text)]
        if len(oov) > (1 - _MIN_ENCODABLE) * len(words):
            raise UserError(
                f"{text}:{oov[0].line}: the tokenizer cannot encode {len(oov)} of the "
                f"{len(words)} words, such as {oov[0].text[:40]!r}. Use a model for this "
                "language and script, or spell out the numbers."
            )
