"""--restore-punctuation: Whisper's own case and punctuation, for labels that have none.

Tuned on a few hours of plain text, Whisper forgets how to write them, and makes more word errors
than it did untouched. So the labels keep their words, and take the rest from its hypotheses.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from nunatak.audio.features import FRAMES_PER_SECOND
from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.plan import sorted_batches
from nunatak.data.cuts import written_text
from nunatak.data.index import CutIndex, index_folder
from nunatak.data.run import Run
from nunatak.files import digest, file_state, json_line, read_records, write_text
from nunatak.logs import progress_bar
from nunatak.models.whisper.encoder import WholeWhisperEncoder
from nunatak.runtime.precision import PrecisionConfig
from nunatak.tasks.asr.config import LanguageConfig
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task
from nunatak.text.punctuation import are_plain, punctuated

logger = logging.getLogger(__name__)

MAX_HOURS = 20  # The leader decodes them alone. On more, the model learns the plain style well.
_PROBED_CUTS = 12
_LEAST_MATCHED = 0.7  # of the words. A model that gets fewer right has no style worth keeping.
_BATCH_FRAMES = {"cpu": 30_000, "cuda": 50_000}


def restore_punctuation(run: Run, corpora: Sequence[tuple[CutIndex, str]]) -> None:
    """Fill in `written` of each index whose labels are plain. Each comes with its language."""
    hours = sum(int(cuts.frames.sum()) for cuts, _ in corpora) / FRAMES_PER_SECOND / 3600
    if not (corpora and run[LanguageConfig].restore_punctuation) or hours > MAX_HOURS:
        return
    for cuts, language in corpora:
        if texts := run.group.from_leader(partial(_cached, run, cuts, language)):
            cuts.written = {(cuts.folder_of(0), name): text for name, text in texts.items()}
            logger.info(
                f"The labels of {cuts.manifests[0].name} take the starting model's case and "
                "punctuation. --restore-punctuation false keeps them plain."
            )


def _cached(run: Run, cuts: CutIndex, language: str) -> dict[str, str]:
    """The new label of each cut, by its id. None, if the labels stay as they are."""
    assert run.starting_model
    if not are_plain(written_text(cuts[row]) for row in range(len(cuts))):
        return {}
    source = run.starting_model[1]
    key = digest(source, file_state(source), cuts.fingerprint, cuts.audio_fingerprints, language)
    path = index_folder(cuts.folder_of(0)) / f"punctuated-{key}.jsonl"
    if not path.is_file():
        lines = (json_line({"id": k, "text": v}) for k, v in _decode(run, cuts, language).items())
        write_text(path, "".join(lines))
    return {record["id"]: record["text"] for record in read_records(path)}


@torch.no_grad()
def _decode(run: Run, cuts: CutIndex, language: str) -> dict[str, str]:
    assert run.starting_model
    device = run.group.device
    task = load_task(*run.starting_model, AsrTask, run.recipe, checks_code=False).to(device)
    assert isinstance(task.model.encoder, WholeWhisperEncoder)
    task.model.encoder.trained_frames.fill_(1)  # Unpadded, it is thrice as fast, and good enough.

    def restored(rows: np.ndarray) -> Iterator[tuple[str, str, int]]:
        tokenizers = [task.tokenizer.in_language(language)]
        dataset = SpeechDataset(cuts.select(rows), task.features, tokenizers)
        for request in sorted_batches(cuts.frames[rows], _BATCH_FRAMES[device.type]):
            batch = dataset.finish(dataset[request], device).to(device)
            with run.settings[PrecisionConfig].autocast(device):
                predicted = task.model.predict(batch.features, batch.feature_lengths)
                lengths = task.model.output_lengths(batch.feature_lengths)
                paths = task.model.main_head.validation_search(batch, predicted, lengths)
            for name, label, tokens in zip(batch.ids, batch.texts, paths, strict=False):
                yield name, *punctuated(label, task.tokenizer.decode(tokens))

    rows = np.flatnonzero(cuts.frames <= task.model.encoder.max_input_frames)
    probed = list(restored(rows[:: len(rows) // _PROBED_CUTS + 1])) if len(rows) else []
    words = sum(len(text.split()) for _, text, _ in probed)
    if sum(matches for *_, matches in probed) <= _LEAST_MATCHED * words:
        return {}
    texts = {}
    with progress_bar("restoring punctuation", len(rows), " cuts") as bar:
        for name, text, _ in restored(rows):
            texts[name] = text
            bar.update()
    return texts
