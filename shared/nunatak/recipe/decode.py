"""A recipe's decode.py: tunes on dev, decodes its dev and test sets, and records the results."""

import functools
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from nunatak.batching.train_data import LoaderConfig
from nunatak.checkpoints.file import deserialize, load_checkpoint
from nunatak.checkpoints.select import WeightsConfig, choose_checkpoint
from nunatak.config import Parser, Settings
from nunatak.data.corpus import AsrDataModule
from nunatak.data.index import CutIndex
from nunatak.decoding.config import SearchConfig
from nunatak.decoding.evaluate import Decoded, SetDecoder, duration
from nunatak.decoding.lockstep import Lockstep
from nunatak.decoding.methods import Decoder
from nunatak.decoding.model import AcousticModel
from nunatak.decoding.results import record_result, result_label, result_line
from nunatak.decoding.tuning import as_flags, tune
from nunatak.errors import UserError, report_errors
from nunatak.files import json_line, write_text
from nunatak.logs import FILE_ONLY, log_to_file
from nunatak.precision import PrecisionConfig
from nunatak.pretrained.huggingface import local_checkpoint
from nunatak.ranks.group import Group
from nunatak.ranks.launch import LaunchConfig, launch
from nunatak.recipe.asr_flags import DECODE_ADVICE, TRAIN_GROUPS
from nunatak.recipe.decode_flags import DECODE_GROUPS, DecodeConfig
from nunatak.recipe.flags import Folders, parse_recipe_flags
from nunatak.text.scoring import Metric, align, scoring_units
from nunatak.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)


def decode_main(
    module: type[AsrDataModule], description: str | None = None, argv: Sequence[str] | None = None
) -> None:
    """Decode the module's corpus as the command line says, then exit."""
    words = list(sys.argv[1:] if argv is None else argv)
    with report_errors():
        settings, search = _read_flags(module, words, description)
        work = functools.partial(_decode, module(settings[module.Options]), settings, search)
        sys.exit(launch(work, settings[LaunchConfig]))


def _read_flags(
    module: type[AsrDataModule], argv: Sequence[str], description: str | None
) -> tuple[Settings, SearchConfig]:
    settings = parse_recipe_flags(
        module, DECODE_GROUPS, TRAIN_GROUPS, description, argv, DECODE_ADVICE
    )
    # One config serves every method, so only flags are refused for having no effect.
    flags = Parser([SearchConfig, DecodeConfig], None).read_known(argv)[0]
    search = settings[SearchConfig].for_method(flags)
    if "tune_duration" in flags and search.method == "ctc-decoding":
        raise UserError("--method ctc-decoding has no scale to tune. Leave out --tune-duration.")
    return settings, search


def _decode(module: AsrDataModule, settings: Settings, search: SearchConfig, group: Group) -> int:
    folders, config, lockstep = settings[Folders], settings[DecodeConfig], Lockstep(group)
    parts, dev = _chosen_parts(module, settings)
    module.recall(folders.work, folders.cuts(module))
    model = _load_model(settings, lockstep)
    if group.is_leader:
        log_to_file(folders.exp / "log" / "log-decode.txt")
    with lockstep.apart():
        decoder = Decoder(model, search, folders.work.data / "lm", _graph_dir(folders, model))
        dev = dev if decoder.open_scales else []
        cuts = {part: CutIndex([folders.cuts(module).path(part)]) for part in dev + parts}
        identity = decoder.identity()
    with closing(decoder):
        facts = {name: getattr(search, name) for name in ("method", *decoder.scales)}
        facts |= {"test_sets": parts, "tune_duration": config.tune_duration}
        facts |= {"its search settings or files": identity}
        facts |= {"its cuts": [index.fingerprint for index in cuts.values()]}
        group.check_agreement(facts)
        # A model from elsewhere may write by another text rule than the references follow.
        may_differ = module.is_users_own or model.task.features.takes_samples
        rule = module.normalize if may_differ else str
        sets = SetDecoder(decoder, settings[LoaderConfig], config.batch_size, lockstep, rule)
        tuning = _tune(sets, {part: cuts[part] for part in dev}, module.metric, config)
        other_settings = _other_settings(settings)
        label = result_label(
            folders.exp, search.method, model.path, decoder.scales, identity | other_settings
        )
        for part in parts:
            group.barrier()
            started = time.perf_counter()
            decoded = sets.decode(part, cuts[part])
            rtfx = round(duration(cuts[part]) / (time.perf_counter() - started), 2)
            with lockstep.apart():
                if group.is_leader:
                    details = {"rtfx": rtfx, **tuning}
                    _record(folders.exp, part, label, sets, module.metric, decoded, details)
    with lockstep.apart():
        if group.is_leader:
            from nunatak.decoding.report import write_report  # matplotlib is slow to import

            title = f"{module.corpus}: {folders.exp.name}"
            logger.info("Report: %s", write_report(folders.exp, title))
    return 0


def _chosen_parts(module: AsrDataModule, settings: Settings) -> tuple[list[str], list[str]]:
    """The parts to decode, dev first, and the dev parts."""
    manifests = settings[Folders].cuts(module)
    prepared = manifests.parts()
    dev = module.valid_parts(prepared)
    named = list(dict.fromkeys(settings[DecodeConfig].test_sets))
    parts = named or dev + module.test_parts(prepared)
    missing = [part for part in parts if part not in prepared]
    if missing or not parts:
        what = f"part {missing[0]}" if missing else "dev or test part"
        raise UserError(
            f"{manifests.folder} has no {what}. Give --test-sets from: {', '.join(prepared)}."
        )
    return sorted(parts, key=lambda part: part not in dev), dev


def _load_model(settings: Settings, lockstep: Lockstep) -> AcousticModel:
    """The leader sends its checkpoint, since other nodes may not share its disk."""
    group, path, data = lockstep.group, Path(), b""
    with lockstep.apart():
        if group.is_leader:
            path = local_checkpoint(
                choose_checkpoint(settings[Folders].exp, settings[WeightsConfig])
            )
            state = load_checkpoint(path)
            data = path.read_bytes() if group.world_size > 1 else b""
    path, data = group.broadcast(path), group.broadcast_bytes(data)
    with lockstep.apart():
        state = deserialize(data, path) if data else state
        return AcousticModel(state, path, group.device, settings[PrecisionConfig])


def _graph_dir(folders: Folders, model: AcousticModel) -> Path:
    if folders.lang_dir is None:
        with suppress(UserError):  # a checkpoint from elsewhere needs no stage 2
            return folders.work.lang_dir()
        return folders.exp / "graphs"
    if load_tokenizer(folders.lang_dir).symbols != model.tokenizer.symbols:
        raise UserError(
            f"{folders.lang_dir} has other tokens than {model.path}. Leave out --lang-dir: the "
            "checkpoint holds its own."
        )
    return folders.lang_dir


def _other_settings(settings: Settings) -> dict[str, Any]:
    """The settings outside the search that can change the text, where they are not the default."""
    precision = settings[PrecisionConfig].precision
    facts = {
        "precision": precision != "auto" and precision,
        "on_the_fly_feats": settings[LoaderConfig].computes_features,
        "manifest_dir": settings[Folders].manifest_dir,
    }
    return {name: value for name, value in facts.items() if value}


def _tune(
    sets: SetDecoder, dev: dict[str, CutIndex], metric: Metric, config: DecodeConfig
) -> dict[str, Any]:
    """Set the decoder's open scales, and return what a result says about that."""
    decoder = sets.decoder
    if not dev:
        if decoder.open_scales and sets.lockstep.group.is_leader:
            logger.warning("There is no dev part to tune on. Using %s.", as_flags(decoder.scales))
        return {}
    started = time.perf_counter()
    decoder.scales = tune(sets, dev, metric, config.tune_duration)
    logger.info("Tuned on %s: %s", ", ".join(dev), as_flags(decoder.scales))
    return {"tuned_on": list(dev), "tuning_seconds": round(time.perf_counter() - started, 2)}


def _record(
    exp_dir: Path,
    part: str,
    label: str,
    sets: SetDecoder,
    metric: Metric,
    decoded: list[Decoded],
    details: dict[str, Any],
) -> None:
    decoder = sets.decoder
    details = {**details, "backend": decoder.backend, **decoder.scales}
    if decoder.lm_files:
        details["lm"] = str(decoder.lm_files.first)
    details["fallbacks"] = [row.id for row in decoded if row.hypotheses[0].fallback]
    if details["fallbacks"]:
        logger.warning(
            "%s: no path through the graph for %d utterances, such as %s, so they have their "
            "greedy text. Raise --search-beam, or use a language model with more words.",
            *(part, len(details["fallbacks"]), details["fallbacks"][0]),
        )
    if decoder.config.nbest:
        details["nbest"] = f"nbest-{part}-{label}.jsonl"
        rows = ({"id": r.id, "hypotheses": [h.record() for h in r.hypotheses]} for r in decoded)
        write_text(exp_dir / details["nbest"], "".join(map(json_line, rows)))
    units = functools.partial(scoring_units, metric=metric)
    scored = [
        align(row.id, units(row.reference), units(sets.normalize(row.hypotheses[0].text)))
        for row in decoded
    ]
    result = record_result(
        exp_dir, part, decoder.config.method, label, decoder.model.path, metric, scored, details
    )
    logger.info("%s", result_line(result), extra=FILE_ONLY)
    print(result_line(result), flush=True)
