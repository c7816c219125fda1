"""What a recipe's decode.py does: tune on dev, decode the dev and test sets, and record results."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nunatak.data.batching.config import LoaderConfig, OnTheFlyConfig
from nunatak.data.corpus import AsrDataModule
from nunatak.data.index import CutIndex
from nunatak.data.run import Folders, Run
from nunatak.data.workdir import MIX_RECORD
from nunatak.decoding.choice import choose_methods, open_search
from nunatak.decoding.config import DecodeConfig, Method, SearchFolders
from nunatak.decoding.methods import LanguageMethod, NbestMethod
from nunatak.decoding.model import AcousticModel, load_model
from nunatak.decoding.neural.lodr import estimate_lodr
from nunatak.decoding.search import Search
from nunatak.errors import UserError
from nunatak.evaluation.results import (
    label_for_code,
    manifest_speakers,
    record_result,
    refuse_foreign_results,
    result_label,
    result_line,
)
from nunatak.evaluation.sets import Decoded, SetDecoder, duration
from nunatak.evaluation.tuning import as_flags, tune
from nunatak.files import read_records
from nunatak.files.ownership import is_own
from nunatak.logs import FILE_ONLY, log_to_file
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.config import TrustConfig, WeightsConfig
from nunatak.runtime.checkpoints.file import deserialize, load_checkpoint, serialize
from nunatak.runtime.checkpoints.provenance import (
    code_changes,
    provenance,
    trained_with,
    warn_of_other_code,
)
from nunatak.runtime.checkpoints.select import choose_checkpoint
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.user_code import trusting
from nunatak.tasks.lora import with_base
from nunatak.text.languages import language_code
from nunatak.text.scoring import Metric, Scored, align, with_speakers
from nunatak.text.tokenizer.loading import load_tokenizer
from nunatak.text.tokenizer.multilingual import MultilingualTokenizer

logger = logging.getLogger(__name__)

CheckModel = Callable[[AcousticModel, Mapping[str, Any]], None]


def evaluate(run: Run, methods: Sequence[type[Method]], check_model: CheckModel) -> int:
    """Run on every rank, and return the exit status.

    `methods` are the recipe's own. `check_model` gets the model and the settings of its training.
    """
    module, folders, group, config = run.data_module, run.folders, run.group, run[DecodeConfig]
    assert isinstance(module, AsrDataModule)
    parts, dev = _chosen_parts(run)
    module.recall(folders.work, folders.cuts(module))
    mixed = {} if config.test_sets else group.broadcast(_mixed_dev_sets(folders.exp))
    if group.is_leader:
        refuse_foreign_results(folders.exp, [*parts, *mixed], module.metric)
    model, trained = _load_model(run, check_model)
    if group.is_leader:
        log_to_file(folders.exp / "log" / "log-decode.txt")
    with group.apart():
        places = SearchFolders(lm=folders.work.data / "lm", graphs=_graph_dir(folders, model))
        chosen = choose_methods(run.settings.values, run.flags, methods)
        if not mixed:
            chosen = [_with_language(each, module.language, model) for each in chosen]
        search = open_search(model, [_with_lodr_lm(each, run, model) for each in chosen], places)
        method = search.method.name
        if "tune_duration" in run.flags and not search.scales:
            raise UserError(f"--method {method} has no scale to tune. Leave out --tune-duration.")
        dev = dev if search.open_scales else []
        paths = {part: folders.cuts(module).path(part) for part in dev + parts} | mixed
        cuts, parts = {part: CutIndex([path]) for part, path in paths.items()}, [*parts, *mixed]
        identity = search.identity()
    with closing(search):
        facts: dict[str, Any] = {"method": method, **search.scales}
        facts |= dict.fromkeys(search.open_scales)
        facts |= {"its weights or chunks": model.variant}
        facts |= {"test_sets": parts, "tune_duration": config.tune_duration}
        facts |= {"its search settings or files": identity}
        facts |= {"its cuts": [index.fingerprint for index in cuts.values()]}
        group.check_agreement(facts)
        sets = SetDecoder(
            search=search,
            group=group,
            loader=run[LoaderConfig],
            batch_size=config.batch_size,
            on_the_fly=run[OnTheFlyConfig].on_the_fly_feats,
            normalize=module.normalize,
        )
        tuning = _tune(sets, {part: cuts[part] for part in dev}, module.metric, config)
        others = identity | _other_settings(run)
        named = model.variant | search.scales
        label = result_label(folders.exp, method, model.path, named, others)
        if group.is_leader:
            code = _code_facts(run, model, trained)
            plain_label, label = label, label_for_code(folders.exp, label, code)
            if label != plain_label:
                logger.info(f"The results of {plain_label} are from other code, and stay.")
            refuse_foreign_results(folders.exp, parts, module.metric, label)
        for part in parts:
            group.barrier()
            started = time.perf_counter()
            decoded = sets.decode(part, cuts[part], module.metric)
            rtfx = round(duration(cuts[part]) / (time.perf_counter() - started), 2)
            with group.apart():
                if group.is_leader:
                    manifest = os.path.relpath(paths[part].resolve(), folders.exp.resolve())
                    details = {"rtfx": rtfx, **tuning, "manifest": manifest, **code}
                    if audio := cuts[part].audio_fingerprints.get("the training audio"):
                        details["set_fingerprint"] = audio
                    if rule := sets.text_rule(decoded):
                        details["text_rule"] = rule
                    scored = _scored(sets, decoded, module.metric, paths[part])
                    _record(
                        folders.exp, part, label, search, module.metric, decoded, scored, details
                    )
    with group.apart():
        if group.is_leader:
            from nunatak.evaluation.report import write_report  # matplotlib is slow to import.

            title = f"{module.corpus}: {folders.exp.name}"
            logger.info("Report: %s", write_report(folders.exp, title))
    return 0


def _chosen_parts(run: Run) -> tuple[list[str], list[str]]:
    """Return the parts to decode, with dev first, and the dev parts."""
    manifests = run.folders.cuts(run.data_module)
    prepared = manifests.parts()
    dev = run.data_module.valid_parts(prepared)
    named = list(dict.fromkeys(run[DecodeConfig].test_sets))
    parts = named or dev + run.data_module.test_parts(prepared)
    missing = [part for part in parts if part not in prepared]
    if missing or not parts:
        what = f"part {missing[0]}" if missing else "dev or test part"
        raise UserError(
            f"{manifests.folder} has no {what}. Give --test-sets from: {', '.join(prepared)}."
        )
    return sorted(parts, key=lambda part: part not in dev), dev


def _mixed_dev_sets(exp_dir: Path) -> dict[str, Path]:
    """Return the manifest of each dev part of the corpora that training mixed in, as NAME-PART."""
    found = {}
    for record in read_records(exp_dir / MIX_RECORD) if is_own(exp_dir / MIX_RECORD) else ():
        for path in map(Path, record["dev"]):
            if path.is_file():
                part = path.name.partition("_cuts_")[2].removesuffix(".jsonl.gz")
                found[f"{record['name']}-{part}"] = path
            else:
                logger.warning("%s has gone, so that dev set of the mix is not decoded.", path)
    return found


def _load_model(run: Run, check_model: CheckModel) -> tuple[AcousticModel, Mapping[str, Any]]:
    """Return the model and the provenance of its training.

    Rank 0 broadcasts its checkpoint, since other nodes may not share its disk.
    """
    group, path, data = run.group, Path(), b""
    with group.apart():
        if group.is_leader:
            path = local_checkpoint(choose_checkpoint(run.folders.exp, run[WeightsConfig]))
            state = with_base(load_checkpoint(path), path)
            data = bytes(serialize(state)) if group.world_size > 1 else b""
    path, data = group.broadcast(path), group.broadcast_bytes(data)
    with group.apart(), trusting(run[TrustConfig].trust_model):
        state = deserialize(data, path) if data else state
        model = load_model(state, path, group.device, run.settings, run.recipe, checks_code=False)
        check_model(model, state.get("settings", {}))
        return model, trained_with(state)


def _with_language(method: Method, language: str | None, model: AcousticModel) -> Method:
    """Tell a multilingual model the corpus's language, unless a flag or fine-tuning has set one."""
    tokenizer, code = model.tokenizer, language_code(language or "")
    if not (isinstance(tokenizer, MultilingualTokenizer) and isinstance(method, LanguageMethod)):
        return method
    is_open = not (method.language or tokenizer.languages) and code in tokenizer.language_ids
    return replace(method, language=code) if is_open else method


def _with_lodr_lm(method: Method, run: Run, model: AcousticModel) -> Method:
    """Estimate LODR's n-gram, if the method needs one and names none."""
    if not isinstance(method, NbestMethod) or not method.uses_lodr or method.lodr_lm:
        return method
    module, manifests = run.data_module, run.folders.cuts(run.data_module)
    paths = [manifests.path(part) for part in module.train_parts(manifests.parts())]
    if not paths:
        raise UserError(f"{manifests.folder} has no training part for LODR. Give --lodr-lm ARPA.")
    order, folder = method.lodr_order, run.folders.exp
    path = estimate_lodr(paths, module.normalize, model.tokenizer, order, folder)
    return replace(method, lodr_lm=path)


def _code_facts(run: Run, model: AcousticModel, trained: Mapping[str, Any]) -> dict[str, Any]:
    """The provenance that a result records. A change since `trained` is a warning."""
    facts = provenance(run.recipe, map(type, model.task.modules()))
    if changes := code_changes(trained, facts):
        facts["changed_since_training"] = list(changes)
    warn_of_other_code(model.path, changes)
    return facts


def _graph_dir(folders: Folders, model: AcousticModel) -> Path:
    if folders.lang_dir is None:
        with suppress(UserError):  # A checkpoint from elsewhere needs no stage 2.
            return folders.work.lang_dir()
        return folders.exp / "graphs"
    if load_tokenizer(folders.lang_dir).symbols != model.tokenizer.symbols:
        raise UserError(
            f"{folders.lang_dir} has other tokens than {model.path}. Leave out --lang-dir: the "
            "checkpoint holds its own."
        )
    return folders.lang_dir


def _other_settings(run: Run) -> dict[str, Any]:
    """The settings outside the search that can change the text, where they are not the default."""
    precision = run[PrecisionConfig].precision
    facts = {
        "precision": precision != "auto" and precision,
        "on_the_fly_feats": run[OnTheFlyConfig].on_the_fly_feats,
        "manifest_dir": run.folders.manifest_dir,
    }
    return {name: value for name, value in facts.items() if value}


def _tune(
    sets: SetDecoder, dev: dict[str, CutIndex], metric: Metric, config: DecodeConfig
) -> dict[str, Any]:
    """Set the search's open scales, and return what a result says about that."""
    search = sets.search
    if not dev:
        if search.open_scales and sets.group.is_leader:
            logger.warning("There is no dev part to tune on. Using %s.", as_flags(search.scales))
        return {}
    started = time.perf_counter()
    search.scales |= tune(sets, dev, metric, config.tune_duration)
    logger.info("Tuned on %s: %s", ", ".join(dev), as_flags(search.scales))
    return {"tuned_on": list(dev), "tuning_seconds": round(time.perf_counter() - started, 2)}


def _scored(
    sets: SetDecoder, decoded: list[Decoded], metric: Metric, manifest: Path
) -> list[Scored]:
    scored = [align(r.id, *sets.units(r.reference, r.hypotheses[0], metric)) for r in decoded]
    return with_speakers(scored, manifest_speakers(manifest))


def _record(
    exp_dir: Path,
    part: str,
    label: str,
    search: Search,
    metric: Metric,
    decoded: list[Decoded],
    scored: list[Scored],
    details: dict[str, Any],
) -> None:
    details = {**details, "backend": search.backend, **search.model.variant, **search.scales}
    if search.model.is_chunked:
        details["latency_ms"] = search.model.latency_ms
    if search.lm_files:
        details["lm"] = str(search.lm_files.first)
    for name, source in search.sources.items():
        details |= {name: source.name, f"{name}_hash": source.hash}
    details["fallbacks"] = lost = [row.id for row in decoded if row.hypotheses[0].fallback]
    if lost:
        logger.warning(
            f"{part}: no path through the graph for {len(lost)} utterances, such as {lost[0]}, so "
            "they have their greedy text. Raise --search-beam, or use a language model with more "
            "words."
        )
    rows = ({"id": r.id, "hypotheses": [h.record() for h in r.hypotheses]} for r in decoded)
    method, nbest = search.method.name, rows if search.method.nbest else None
    result = record_result(
        exp_dir, part, method, label, search.model.path, metric, scored, details, nbest
    )
    logger.info("%s", result_line(result), extra=FILE_ONLY)
    print(result_line(result), flush=True)
