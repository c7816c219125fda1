"""The language of each training corpus, for a model that is told it."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from nunatak.data.batching.dataset import SpeechDataset
from nunatak.data.batching.plan import sorted_batches
from nunatak.data.index import CutIndex
from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.models.pretrained.family import lacks_heads
from nunatak.tasks.asr.config import LanguageConfig
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task
from nunatak.text.languages import language_code
from nunatak.text.tokenizer.loading import tokenizer_from_state
from nunatak.text.tokenizer.multilingual import MultilingualTokenizer
from nunatak.training.config import TrainConfig

logger = logging.getLogger(__name__)

_DETECTED_CUTS = 6


def corpus_languages(run: Run, corpora: Sequence[CutIndex]) -> list[str]:
    """A code for each corpus, of which the first is the run's own. None if the model takes none.

    A corpus has the language that its manifests state, or else the one that the model detects.
    """
    named, start = run[LanguageConfig].language, run.starting_model
    tokenizer = start and not lacks_heads(start[0]) and tokenizer_from_state(start[0]["tokenizer"])
    if not isinstance(tokenizer, MultilingualTokenizer):
        if "restore_punctuation" in run.flags:
            raise UserError("--restore-punctuation is for a whole Whisper. Leave it out.")
        if named:
            raise UserError(
                "--language is for a model that is told its language, as a whole Whisper is. Leave "
                "it out."
            )
        return []
    chosen = tokenizer.known_language(named) if named and named.lower() != "auto" else None
    codes = [_stated(cuts, tokenizer) or _detected(run, cuts) for cuts in corpora]
    if chosen and chosen != codes[0]:
        logger.warning(
            f"--language is {chosen}, but the speech of {corpora[0]} seems to be {codes[0]}. Check "
            "the flag, unless the model does not know the corpus's language."
        )
        codes[0] = chosen
    logger.info("Language: %s.", ", and in the mix ".join(codes))
    return codes


def _stated(cuts: CutIndex, tokenizer: MultilingualTokenizer) -> str | None:
    if len(tokenizer.language_ids) == 1:
        return min(tokenizer.language_ids)
    names = (each.get("language") for each in cuts[0].get("supervisions", ()))
    code = language_code(next(filter(None, names), ""))
    return code if code in tokenizer.language_ids else None


def _detected(run: Run, cuts: CutIndex) -> str:
    if not run.settings[TrainConfig].shard_model:
        return _guess(run, cuts)
    return run.group.from_leader(lambda: _guess(run, cuts))  # Only it may hold the whole model.


@torch.no_grad()
def _guess(run: Run, cuts: CutIndex) -> str:
    assert run.starting_model
    device = run.group.device
    task = load_task(*run.starting_model, AsrTask, run.recipe, checks_code=False).to(device)
    # Longer cuts are detected more surely.
    usable = np.flatnonzero(cuts.frames <= (task.max_frames or np.inf))
    longer = usable[np.argsort(cuts.frames[usable], kind="stable")][len(usable) // 2 :]
    rows = longer[:: max(1, len(longer) // _DETECTED_CUTS)][:_DETECTED_CUTS]
    totals = dict.fromkeys(["en"], 0.0)  # Stays if no cut is usable, which training then reports.
    dataset = SpeechDataset(cuts.select(rows), task.features) if len(rows) else None
    for request in sorted_batches(cuts.frames[rows], 0, 1):
        assert dataset
        batch = dataset.finish(dataset[request], device)
        if batch.ids:
            predicted = task.model.predict(batch.features.to(device), batch.feature_lengths)
            lengths = task.model.output_lengths(batch.feature_lengths)
            for code, probability in task.model.main_head.languages(predicted, lengths)[0].items():
                totals[code] = totals.get(code, 0.0) + probability
    return max(totals, key=totals.__getitem__)
