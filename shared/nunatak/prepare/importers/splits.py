"""Recognises a corpus's own train, dev and test splits, and leaves missing ones to stage 1."""

import re
from collections.abc import Sequence
from pathlib import Path

from nunatak.data.corpus import MODEL_LABELLED, Split, Utterance
from nunatak.files.disk_list import DiskList
from nunatak.prepare.importers.config import CorpusOptions

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def role_of(name: str) -> str:
    """Return train, dev or test for a name such as `my_valid_set.csv`, or "" if it is unclear."""
    # In the first Common Voice, `valid` says that listeners have validated the clips.
    words = re.findall("[a-z]+", name.lower().replace("cv-valid-", ""))
    roles = {_ROLES[word] for word in words if word in _ROLES}
    return roles.pop() if len(roles) == 1 else ""


def role_of_folder(relative: Path) -> str:
    return next(filter(None, map(role_of, relative.parts)), "")


def assign_parts(utterances: Sequence[Utterance], options: CorpusOptions) -> Sequence[Utterance]:
    """Give every utterance a part. Those that have none are for training.

    Stage 1 is asked to draw dev from training if none is given, and test if neither is given.
    """
    given = {u.part.partition("-")[0] for u in utterances if not u.fault} - {"", "train"}
    shares = {"test": 0 if given else options.test_share}
    shares["dev"] = 0 if "dev" in given else options.dev_share
    shares = {part: share for part, share in shares.items() if share}
    flags = {name: float(vars(options)[name]) for name in ("split_seed", "dev_share", "test_share")}
    split = Split(shares, options.split_seed, flags) if shares else None

    def assigned(u: Utterance) -> Utterance:
        part = u.part or "train"
        is_free = part.startswith("train") and part != MODEL_LABELLED
        return u._replace(part=part, split=split if is_free else None)

    return DiskList(map(assigned, utterances))
