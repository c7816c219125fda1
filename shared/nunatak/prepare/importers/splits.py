"""Splits a corpus into train, dev and test: as it says, or by a seed where it says nothing."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from nunatak.data.corpus import MODEL_LABELLED, Utterance
from nunatak.errors import UserError
from nunatak.files import digest
from nunatak.prepare.importers.config import CorpusOptions

logger = logging.getLogger(__name__)

_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_MOST_OVERSHOOT = 1.5  # Whole speakers may make a held-out part so many times its share.


def role_of(name: str) -> str:
    """Return train, dev or test for a name such as `my_valid_set.csv`, or "" if it is unclear."""
    # In the first Common Voice, `valid` says that listeners have validated the clips.
    words = re.findall("[a-z]+", name.lower().replace("cv-valid-", ""))
    roles = {_ROLES[word] for word in words if word in _ROLES}
    return roles.pop() if len(roles) == 1 else ""


def role_of_folder(relative: Path) -> str:
    return next(filter(None, map(role_of, relative.parts)), "")


def _hold_out(sizes: Counter[str], shares: dict[str, float], seed: int) -> dict[str, str]:
    """Choose the groups that leave training, and their parts, whatever the input's order."""
    free = sorted(sizes, key=lambda group: digest(seed, group))
    if sum(shares.values()) < 1:
        free.remove(max(free, key=sizes.__getitem__))  # Training keeps the largest group.
    parts: dict[str, str] = {}
    for part, share in shares.items():
        target, taken = share * sizes.total(), 0
        for group in free:
            if taken < target and taken + sizes[group] <= _MOST_OVERSHOOT * target:
                parts[group], taken = part, taken + sizes[group]
        if not taken and free:
            parts[min(free, key=sizes.__getitem__)] = part
        free = [group for group in free if group not in parts]
    return parts | (dict.fromkeys(free, list(shares)[-1]) if sum(shares.values()) == 1 else {})


def assign_parts(
    utterances: Sequence[Utterance], corpus: Path, options: CorpusOptions
) -> list[Utterance]:
    """Give every utterance a part. Those that have none are for training.

    A dev part is held out of training if none is given, and a test part if neither is given.
    """
    given = {u.part.partition("-")[0] for u in utterances if not u.fault} - {"", "train"}
    shares = {"test": 0 if given else options.test_share}
    shares["dev"] = 0 if "dev" in given else options.dev_share
    shares = {part: share for part, share in shares.items() if share}
    utterances = [u._replace(part=u.part or "train") for u in utterances]

    def is_free(utterance: Utterance) -> bool:
        is_training = utterance.part.startswith("train") and utterance.part != MODEL_LABELLED
        return is_training and not utterance.fault

    pool = list(filter(is_free, utterances))
    if not (pool and shares):
        return utterances
    groupings: dict[str, Callable[[Utterance], str]] = {
        "speaker": lambda u: u.speaker,
        "recording": lambda u: u.recording or u.id,
        "utterance": lambda u: u.id,
    }
    needed = len(shares) + (sum(shares.values()) < 1)
    for unit, group_of in groupings.items():
        sizes = Counter(map(group_of, pool))
        if len(sizes.keys() - {""}) >= needed:
            parts = _hold_out(sizes, shares, options.split_seed)
            logger.info("Made %s by %s, seed %d.", " and ".join(shares), unit, options.split_seed)
            return [
                u._replace(part=parts.get(group_of(u), u.part)) if is_free(u) else u
                for u in utterances
            ]
    if any(utterance.fault for utterance in utterances):
        return utterances  # The list of faults will say more than the error below.
    raise UserError(
        f"{corpus}: {len(pool)} utterances are too few to make {' and '.join(shares)} from. Add "
        "more, or give --dev-share 0 --test-share 0."
    )
