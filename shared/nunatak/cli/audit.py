"""Rank a work folder's utterances by their per-token loss, to find label errors."""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nunatak.config import Parser, Settings, from_values, option
from nunatak.data.batching.config import LoaderConfig
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.decoding.config import ChunkConfig, SearchFolders
from nunatak.errors import UserError
from nunatak.files import as_table, json_line, write_text
from nunatak.files.draft import replacing
from nunatak.files.ownership import refuse_foreign
from nunatak.logs import log_to_terminal
from nunatak.recipe.find import find_recipe, load_datamodule, recipe_of
from nunatak.runtime.checkpoints.config import AverageConfig, WeightsConfig
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.startup import heavy_imports

_SHOWN_ON_TERMINAL, _SHOWN_IN_REPORT = 5, 20


@dataclass(frozen=True)
class AuditConfig:
    """The audit."""

    work_dir: Path = option(Path(), "Work folder, with data/ and exp/.")
    exp_dir: Path | None = option(None, "Experiment folder, in place of exp/ in --work-dir.")
    parts: tuple[str, ...] = option((), "Parts to rank, in place of the training parts.")
    share: float = option(
        0.02, "Fraction of the training utterances to list as suspects.", at_least=0, at_most=1
    )
    recipe: str | None = option(None, "Recipe, in place of the one that prepared the folder.")
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Compute device.")


def _write_list(folder: Path, text: str) -> Path:
    """An earlier list is never replaced, since it may be edited, or in use by --exclude."""
    names = itertools.chain(["suspects.tsv"], (f"suspects-{n}.tsv" for n in itertools.count(2)))
    paths = (folder / name for name in names)
    path = next(path for path in paths if not path.exists() or path.read_bytes() == text.encode())
    write_text(path, text)
    return path


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    groups = AuditConfig, WeightsConfig, AverageConfig, LoaderConfig, ChunkConfig, PrecisionConfig
    settings = Settings(groups, Parser(groups, __doc__, "nunatak audit").read(argv))
    config = settings[AuditConfig]
    work = WorkDir(config.work_dir.absolute())
    exp_dir = config.exp_dir or work.root / "exp"
    recipe = find_recipe(config.recipe) if config.recipe else recipe_of(work)
    if recipe is None:
        raise UserError(
            f"{work.root} is no prepared work folder. Give --work-dir, and --recipe if prepare.sh "
            "did not write its data/."
        )
    module = load_datamodule(recipe)()
    manifests = Manifests(work.fbank, module.corpus)
    prepared = manifests.parts()
    training = [part for part in prepared if part.startswith("train")]
    parts = list(dict.fromkeys(config.parts)) or module.train_parts(prepared) or prepared
    if unknown := [part for part in parts if part not in prepared]:
        raise UserError(
            f"{work.fbank} has no part {unknown[0]}. Give --parts from: {', '.join(prepared)}."
        )
    refuse_foreign([exp_dir / "audit.tsv", exp_dir / "report.html"], "Move it away or rename it.")
    with heavy_imports():
        from nunatak.data.index import CutIndex
        from nunatak.decoding.choice import choose_methods, open_search
        from nunatak.decoding.model import load_model
        from nunatak.dist import Placement, pick_device
        from nunatak.evaluation.audit import Audited, audit_part
        from nunatak.evaluation.report import AUDIT_NAME, write_report
        from nunatak.models.heads.config import LossConfig
        from nunatak.models.pretrained.huggingface import local_checkpoint
        from nunatak.prepare.exclusions import excluded_so_far
        from nunatak.runtime.checkpoints.file import load_checkpoint
        from nunatak.runtime.checkpoints.select import choose_checkpoint

    path = local_checkpoint(choose_checkpoint(exp_dir, settings[WeightsConfig]))
    state = load_checkpoint(path)
    model = load_model(state, path, pick_device(Placement(), config.device), settings, recipe)
    search = open_search(model, choose_methods({}, ()), SearchFolders(None, exp_dir))
    loader, loss = settings[LoaderConfig], from_values(LossConfig, state.get("settings", {}))
    ranked: list[Audited] = []
    for part in parts:
        ranked += audit_part(part, CutIndex([manifests.path(part)]), search, loader, loss)
    ranked.sort(key=lambda row: (-row.misfit, row.id))

    shown = [
        row._asdict()
        | {"misfit": None if math.isinf(row.misfit) else row.misfit, "metric": model.task.metric}
        | {
            "manifest": os.path.relpath(manifests.path(row.part).resolve(), exp_dir.resolve()),
            "of": len(ranked),
        }
        for row in ranked[:_SHOWN_IN_REPORT]
    ]
    with replacing(exp_dir) as draft:
        write_text(draft / "audit.tsv", as_table([Audited._fields, *ranked], "\t"))
        write_text(draft / AUDIT_NAME, "".join(map(json_line, shown)))
    for row in ranked[:_SHOWN_ON_TERMINAL]:
        print(
            f"{row.misfit:6.2f}  {row.id}\n        label: {row.label}\n        hyp:   {row.heard}"
        )
    print(f"All {len(ranked)} utterances are ranked in {exp_dir / 'audit.tsv'}")
    print(f"Listen to the worst in {write_report(exp_dir, f'{module.corpus}: {exp_dir.name}')}")

    # Leaving out what a model gets wrong would flatter a score, so dev and test are never listed.
    if trained := [row for row in ranked if row.part in training]:
        suspects = trained[: math.ceil(config.share * len(trained))]
        earlier = [(name, part, None, None, None) for name, part in excluded_so_far(work, module)]
        listing = _write_list(work.data, as_table([Audited._fields, *suspects, *earlier], "\t"))
        also = f", with the {len(earlier)} that are left out already," if earlier else ""
        print(f"The worst {len(suspects)} in training{also} are listed in {listing}")
        print("Delete the rows that are right. prepare.sh --exclude FILE then leaves out the rest.")
    return 0
