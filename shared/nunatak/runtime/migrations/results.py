"""Results of earlier releases lack the keys by which results are grouped and scored."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def set_fingerprint(
    result: Mapping[str, Any], references: str, results: Sequence[Mapping[str, Any]]
) -> Any:
    """A result with no fingerprint counts as having the first one recorded for its references."""
    alike = (r for r in results if (r["set"], r.get("references")) == (result["set"], references))
    return next((r["set_fingerprint"] for r in (result, *alike) if "set_fingerprint" in r), None)


def manifest_with_speakers(result: Mapping[str, Any], exp_dir: Path) -> Path | None:
    """A result of format 2 has no copy of its speakers, and names the manifest that has them."""
    if "manifest" not in result or "speakers" in result:
        return None
    path = Path(os.path.normpath(exp_dir.resolve() / result["manifest"]))
    return path if path.is_file() else None
