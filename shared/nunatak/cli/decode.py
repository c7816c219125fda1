"""A recipe's decode.py: decodes its dev and test sets, and records the results."""

import functools
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from nunatak.checkpoint import load_checkpoint
from nunatak.cli.asr_options import DECODE_ADVICE, DECODE_GROUPS, TRAIN_GROUPS
from nunatak.cli.decode_options import DecodeConfig
from nunatak.cli.options import Folders, parse_recipe_flags
from nunatak.config import Settings
from nunatak.data.corpus import AsrDataModule
from nunatak.data.dataset import SpeechDataset
from nunatak.data.features import FRAMES_PER_SECOND
from nunatak.data.index import CutIndex
from nunatak.data.loader import BatchLoader
from nunatak.data.plan import sorted_batches
from nunatak.data.source import LoaderConfig
from nunatak.data.text import scoring_units
from nunatak.decoding.acoustic import AcousticModel
from nunatak.decoding.greedy import GreedySearch
from nunatak.decoding.results import record_result, result_line
from nunatak.decoding.scoring import align
from nunatak.decoding.weights import WeightsConfig, choose_checkpoint
from nunatak.errors import UserError, report_errors
from nunatak.logs import FILE_ONLY, log_to_file, progress_bar
from nunatak.ranks.group import Group
from nunatak.ranks.launch import LaunchConfig, launch
from nunatak.tasks.precision import PrecisionConfig

logger = logging.getLogger(__name__)


def decode_main(
    module: type[AsrDataModule], description: str | None = None, argv: Sequence[str] | None = None
) -> None:
    """Decode the module's corpus as the command line says, then exit."""
    with report_errors():
        settings = parse_recipe_flags(
            module, DECODE_GROUPS, TRAIN_GROUPS, description, argv, DECODE_ADVICE
        )
        work = functools.partial(_decode, module(settings[module.Options]), settings)
        sys.exit(launch(work, settings[LaunchConfig]))


def _chosen_parts(module: AsrDataModule, settings: Settings) -> list[str]:
    manifests = settings[Folders].cuts(module)
    prepared = manifests.parts()
    dev = module.valid_parts(prepared)
    parts = list(dict.fromkeys(settings[DecodeConfig].test_sets)) or dev + module.test_parts(
        prepared
    )
    missing = [part for part in parts if part not in prepared]
    if missing or not parts:
        what = f"part {missing[0]}" if missing else "dev or test part"
        raise UserError(
            f"{manifests.folder} has no {what}. Give --test-sets from: {', '.join(prepared)}."
        )
    return sorted(parts, key=lambda part: part not in dev)


def _decode(module: AsrDataModule, settings: Settings, group: Group) -> int:
    folders, config = settings[Folders], settings[DecodeConfig]
    parts = _chosen_parts(module, settings)
    chosen = choose_checkpoint(folders.exp, settings[WeightsConfig]) if group.is_leader else Path()
    path = group.broadcast(chosen)
    model = AcousticModel(load_checkpoint(path), path, group.device, settings[PrecisionConfig])
    if group.is_leader:
        log_to_file(folders.exp / "log" / "log-decode.txt")
    for part in parts:
        cuts = CutIndex([folders.cuts(module).path(part)])
        started = time.perf_counter()
        texts = _decode_part(part, cuts, model, settings, group)
        elapsed = time.perf_counter() - started
        if group.is_leader:
            units = functools.partial(scoring_units, metric=module.metric)
            scored = [align(name, units(ref), units(hyp)) for name, ref, hyp in sorted(texts)]
            details = {"rtfx": round(cuts.frames.sum() / FRAMES_PER_SECOND / elapsed, 2)}
            label = f"ctc-decoding-{path.stem}"
            result = record_result(
                folders.exp, part, "ctc-decoding", label, path, module.metric, scored, details
            )
            logger.info("%s", result_line(result), extra=FILE_ONLY)
            print(result_line(result), flush=True)
    if group.is_leader:
        from nunatak.decoding.report import write_report  # matplotlib is slow to import

        logger.info("Report: %s", write_report(folders.exp, f"{module.corpus}: {folders.exp.name}"))
    return 0


def _decode_part(
    part: str, cuts: CutIndex, model: AcousticModel, settings: Settings, group: Group
) -> list[tuple[str, str, str]]:
    """(id, reference, hypothesis) for every cut, from all ranks."""
    loader, task = settings[LoaderConfig], model.task
    stored = cuts.feature_config()
    if not loader.computes_features and stored not in (None, task.features):
        raise UserError(
            f"{cuts.folder} has {stored}, but the model needs {task.features}. "
            "Give --on-the-fly-feats true."
        )
    dataset = SpeechDataset(cuts, task.features, on_the_fly=loader.computes_features)
    max_frames = round(loader.max_duration * FRAMES_PER_SECOND)
    requests = sorted_batches(cuts.frames, max_frames, settings[DecodeConfig].batch_size)
    requests = requests[group.rank :: group.world_size]
    batches = BatchLoader(dataset, loader.num_workers, group.device).load(requests)
    search = GreedySearch(task.tokenizer)
    texts = []
    total = sum(len(request.cuts) for request in requests)
    with progress_bar(part, total, " cuts", shown=group.is_leader) as bar:
        for _ in requests:
            with group.watch("loading data"):
                batch = next(batches)
            if batch.unreadable:  # a score without it would be wrong
                raise UserError(batch.unreadable[0])
            encoded, lengths = model.encode(batch)
            found = [hypotheses[0].text for hypotheses in search(encoded.log_probs, lengths)]
            texts += zip(batch.ids, batch.texts, found, strict=True)
            bar.update(len(found))
    return [row for share in group.gather(texts) for row in share]
