"""Lists the utterances that cannot be used, and decides whether a corpus can do without them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nunatak.data.corpus import DataModule
from nunatak.errors import UserError
from nunatak.files import json_line, read_records, write_text

NO_TRANSCRIPT = "the audio has no transcript"
# What is left out for one of these three causes does not count as unusable.
EXCLUDED = "it is listed in --exclude"
SILENT = "the model has labelled silence or steady noise"
ALSO_HELD_OUT = "the first is for training, and shares audio with the second, which is held out"
FAULTS_SHOWN = 5


class Fault(NamedTuple):
    """An utterance that is left out, with the place and the cause to show the user."""

    part: str
    id: str
    place: str  # a file, or file:line
    cause: str


def faults_file(folder: Path, corpus: str, part: str) -> Path:
    return folder / f".{corpus}_{part}.faults"


def write_faults(path: Path, faults: Iterable[Fault]) -> None:
    write_text(path, "".join(json_line(fault._asdict()) for fault in faults))


def read_faults(path: Path) -> list[Fault]:
    return [Fault(**record) for record in read_records(path)]


def list_faults(faults: Iterable[Fault], listing: Path) -> None:
    write_text(listing, "".join(f"{f.part}\t{f.id}\t{f.place}\t{f.cause}\n" for f in faults))


def check_faults(
    faults: Sequence[Fault],
    good: Mapping[str, int],
    module: DataModule,
    max_bad_share: float,
    listing: Path,
) -> None:
    """List all faults in a file, and stop unless they can be left out.

    A few training utterances can. One of dev or test cannot, since that would change the score.
    `good` has the number of usable utterances in each part.
    """
    list_faults(faults, listing)
    on_purpose = (EXCLUDED, SILENT)
    for fault in faults:
        if fault.cause in on_purpose and not good.get(fault.part):
            raise UserError(
                f"nothing is left of {fault.part}:\n{show_faults([fault], listing)}\n"
                "Leave out less, or remove that part from the corpus."
            )
    faults = [fault for fault in faults if fault.cause not in on_purpose]
    expected = NO_TRANSCRIPT if module.has_untranscribed_audio else None
    counts = Counter(fault.part for fault in faults if fault.cause != expected)
    for part in sorted({*counts, *good}):
        total = counts[part] + good.get(part, 0)
        limit = max_bad_share * total
        if module.is_users_own:
            if module.train_parts([part]) and counts[part] <= min(total - 1, limit):
                continue
            if counts[part]:
                raise UserError(
                    f"{len(faults)} utterances cannot be used:\n{show_faults(faults, listing)}\n"
                    "Fix or remove them. Only in training can some be left out, up to "
                    f"--max-bad-share {max_bad_share:g}; {part} has {counts[part]} in {total}."
                )
        if not good.get(part):
            fix = "Nothing is left of it. If the corpus is half unpacked, unpack it again."
        elif not counts[part]:
            continue
        elif not module.train_parts([part]):
            fix = (
                "Leaving them out would change the score. Restore the files or unpack the corpus "
                "again; to do without one, remove both its audio and its transcript."
            )
        elif counts[part] > limit:
            fix = (
                "If the corpus is half unpacked, unpack it again. To train without them, raise "
                f"--max-bad-share from {max_bad_share:g}."
            )
        else:
            continue
        of_part = [f for f in faults if f.part == part and (f.cause != expected or not total)]
        raise UserError(
            f"{part}: {len(of_part)} of {total or len(of_part)} utterances cannot be used:\n"
            f"{show_faults(of_part, listing)}\n{fix}"
        )


def show_faults(faults: Sequence[Fault], listing: Path) -> str:
    lines = [f"  {fault.place}: {fault.cause}" for fault in faults[:FAULTS_SHOWN]]
    return "\n".join([*lines, f"  All are listed in {listing}"])
