"""Fetching files of one commit of a repository on the Hugging Face Hub.

A name is OWNER/NAME, or OWNER/NAME@REVISION with a branch, a tag or a commit. A pinned name has
`@COMMIT` appended to either form, and so records both what was asked for and what it stood for.
"""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from nunatak.errors import UserError, describe
from nunatak.models.pretrained.hub_files import WEIGHT_NAMES, fetching, shard_names

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_PIN = re.compile(r"@[0-9a-f]{40}\Z")


class Snapshot:
    """The commit that `name` stands for: now, or at the last fetch if the Hub does not answer."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache  # Slow.

        self._name, (self._repository, *revisions) = name, name.split("@")
        revision = revisions[-1] if revisions else "main"
        self._fault: Exception | None = None
        with fetching(name):
            try:  # A download would retry for a minute, and has no limit on the wait for a listing.
                info = model_info(self._repository, revision=revision, timeout=_TIMEOUT_SECONDS)
            except Exception as error:  # its own errors, and those of its HTTP client
                cached = try_to_load_from_cache(self._repository, "config.json", revision=revision)
                if not isinstance(cached, str):
                    raise
                self.folder, self._fault = Path(cached).parent, error
                self._files = {path.name for path in self.folder.iterdir()}
                logger.debug("%s is taken from the cache (%s).", name, describe(error))
                return
            self._files = {file.rfilename for file in info.siblings or ()}
            if "config.json" not in self._files:
                raise UserError(
                    f"{name} has no config.json. Use a model that transformers can load; "
                    "`nunatak import-icefall` converts icefall's."
                )
            config = hf_hub_download(self._repository, "config.json", revision=revision)
        self.folder = Path(config).parent

    @property
    def pinned_name(self) -> str:
        return self._name if _PIN.search(self._name) else f"{self._name}@{self.folder.name}"

    def fetch(self, files: Iterable[str]) -> None:
        """Put those of `files` that the commit has into `folder`."""
        from huggingface_hub import hf_hub_download

        with fetching(self._name):
            for file in filter(self._files.__contains__, files):
                hf_hub_download(self._repository, file, revision=self.folder.name)

    def fetch_weights(self) -> None:
        """Fetch one set of weights, although a repository may hold several formats."""
        wanted = [next(filter(self._files.__contains__, WEIGHT_NAMES), WEIGHT_NAMES[0])]
        self.fetch(wanted)
        if wanted[0].endswith(".json"):
            self.fetch(wanted := shard_names(self.folder / wanted[0]))
        if self._fault and not self._files.issuperset(wanted):  # An earlier fetch was interrupted.
            with fetching(self._name):
                raise self._fault


def is_pin_of(pinned: str, name: str) -> bool:
    return _PIN.sub("", pinned) == name
