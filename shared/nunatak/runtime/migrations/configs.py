"""Configs of format 2 kept each conditional section in a file of its own, found by its name."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from nunatak.config import Flags, as_text

logger = logging.getLogger(__name__)


def named_variants(
    path: Path, chosen: Flags, in_use: Collection[Path]
) -> Iterator[tuple[str, Path]]:
    """Each `NAME-CHOICE.yaml` that applies on top of a user's `NAME.yaml`, after its option."""
    for name in ("optimizer", "encoder", "model", "use_transducer"):
        value = chosen.get(name, "ctc" if name == "model" else None)
        variant = path.parent / f"{path.stem}-{'transducer' if value is True else value}.yaml"
        if value and variant.is_file() and variant not in in_use:
            logger.warning(
                f"{variant} applies only because of its name. Move its keys into {path.name}, "
                f"under `if {name.replace('_', '-')} is {as_text(value)}:`."
            )
            yield name, variant
