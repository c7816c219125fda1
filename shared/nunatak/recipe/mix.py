"""train.py's --mix: further prepared corpora, each at a stated share of an epoch's audio."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nunatak.audio.features import Features
from nunatak.data.batching.config import MixConfig, OnTheFlyConfig
from nunatak.data.batching.sources import MAX_WEIGHT, Source
from nunatak.data.corpus import AsrDataModule
from nunatak.data.index import CutIndex
from nunatak.data.run import Run
from nunatak.data.workdir import Manifests, WorkDir
from nunatak.errors import UserError
from nunatak.recipe.find import load_datamodule, recipe_of
from nunatak.text.tokenizer import Tokenizer


class MixedCorpus(NamedTuple):
    """The training and dev cuts of one work folder that is mixed in."""

    work: WorkDir
    name: str
    share: float
    cuts: CutIndex
    valid_cuts: CutIndex | None


def open_mixed(run: Run, features: Features, own: CutIndex) -> list[MixedCorpus]:
    """Each folder's own recipe chooses its parts. `own` has the run's own training cuts."""
    corpora: list[MixedCorpus] = []
    on_the_fly = run[OnTheFlyConfig].on_the_fly_feats or run.starting_model is not None
    for folder, share in run[MixConfig].shares():
        work = WorkDir(folder)
        if not work.fbank.is_dir():
            raise UserError(
                f"--mix: {folder} has no data/fbank, so it is no prepared work folder. Give the "
                "--work-dir of a prepare.sh. The custom recipe prepares tables and Shar folders."
            )
        recipe = recipe_of(work)
        module = load_datamodule(recipe)() if recipe else run.data_module
        if not isinstance(module, AsrDataModule):
            raise UserError(f"--mix: {folder} is not prepared for ASR. Use the custom recipe.")
        manifests = Manifests(work.fbank, module.corpus)
        prepared = manifests.parts()
        train, valid = module.train_parts(prepared), module.valid_parts(prepared)
        if not train:
            raise UserError(f"--mix: {folder} has no training part. Prepare one.")
        cuts = CutIndex([manifests.path(part) for part in train])
        if {path.resolve() for path in cuts.manifests} & {p.resolve() for p in own.manifests}:
            raise UserError(
                f"--mix: {folder} is this run's own corpus, which has the rest. Drop it."
            )
        stored = cuts.feature_config()
        if stored not in (None, features) and not on_the_fly:
            raise UserError(
                f"--mix: {folder} has features of {stored.num_mel_bins} bins at "
                f"{stored.sample_rate} Hz, and this run's have {features.width} at "
                f"{features.sample_rate} Hz. Give --on-the-fly-feats true to compute all from the "
                "audio, or prepare both alike."
            )
        name = "_".join(folder.parent.name.split() if folder.name == "ASR" else folder.name.split())
        if name in [corpus.name for corpus in corpora]:
            name += f"-{len(corpora) + 1}"
        cuts = module.train_cuts(cuts)
        valid_cuts = CutIndex([manifests.path(part) for part in valid]) if valid else None
        corpora.append(MixedCorpus(work, name, share, cuts, valid_cuts))
    return corpora


def mixed_sources(own: Sequence[Source], corpora: Sequence[MixedCorpus]) -> list[Source]:
    """An epoch covers the run's own corpus once, and the others in proportion to their shares."""
    frames = sum(float(source.cuts.frames.sum()) * source.weight for source in own)
    total, sources = frames / (1 - sum(corpus.share for corpus in corpora)), list(own)
    for corpus in corpora:
        weight = corpus.share * total / max(1, int(corpus.cuts.frames.sum()))
        if weight > MAX_WEIGHT:
            raise UserError(
                f"--mix: a share of {corpus.share:g} would repeat {corpus.work.root} {weight:.0f} "
                f"times in each epoch, and the limit is {MAX_WEIGHT}. Lower the share."
            )
        sources.append(Source(corpus.cuts, weight, corpus.name, corpus.valid_cuts))
    return sources


def check_characters(corpora: Sequence[MixedCorpus], tokenizer: Tokenizer) -> None:
    for corpus in corpora:
        counts = corpus.cuts.token_counts(tokenizer)
        if counts.has_many_unknown:
            rows = np.flatnonzero(counts.unknown)[:100]
            used = dict.fromkeys("".join(corpus.cuts.select(rows).texts()))
            lacking = [sign for sign in used if tokenizer.unk_id in tokenizer.encode(sign)]
            raise UserError(
                f"--mix: the text of {corpus.work.root} has characters that this run's tokens "
                f"lack, such as {' '.join(lacking[:10])}. Prepare both corpora with the same "
                "--text-case and --punctuation, or learn tokens from all of them with --tokenizer "
                "char or --tokenizer 500."
            )
