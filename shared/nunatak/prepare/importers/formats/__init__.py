"""One reader per corpus format. A bad line becomes an utterance with a `fault`, not an error."""

from pathlib import Path

from nunatak.data.corpus import Utterance

NEEDS_CONSENT = "the audio comes from a command; read it, then give --allow-commands true"


def faulty(source: str, cause: str, name: str = "") -> Utterance:
    """A placeholder for an unusable line, so that it is listed with the other faults."""
    return Utterance(
        part="", id=name or source, audio=Path(), text="", speaker="", source=source, fault=cause
    )
