"""A text, tokenised once into memory-mapped files, so that its size costs no memory.

Each bucket of sentence lengths has a file of equally wide rows: the length, then the padded tokens.
"""

import hashlib
import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from nunatak.data.batching.loader import Items
from nunatak.data.batching.plan import BatchRequest
from nunatak.files import json_line
from nunatak.files.draft import replacing
from nunatak.logs import progress_bar
from nunatak.tasks.lm.held_out import HeldOutText
from nunatak.tasks.lm.task import TextBatch
from nunatak.text.sample import in_blocks
from nunatak.text.tokenizer import Tokenizer

# A sentence with its end token fits in a width. A longer line is split.
WIDTHS = (8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512)
_LONGEST = WIDTHS[-1] - 1
_SUMMARY = "summary.json"


def write_tokens(
    folder: Path,
    sentences: Iterable[str],
    tokenizer: Tokenizer,
    held_out: HeldOutText | None = None,
) -> list[Path]:
    """Tokenise the sentences that are not `held_out` and need no <unk>. Return the files."""
    dtype, checksum = np.min_scalar_type(max(tokenizer.vocab_size, _LONGEST)), hashlib.sha256()
    tally: Counter[str] = Counter()
    rows: Counter[int] = Counter()
    with (
        replacing(folder, stale=["*.bin"]) as draft,
        progress_bar("tokenising", None, " lines", delay=5) as bar,
    ):
        for block in in_blocks(filter(None, sentences)):
            kept = [line for line in block if line not in held_out] if held_out else block
            encoded = [ids for ids in tokenizer.encode_many(kept) if tokenizer.unk_id not in ids]
            pieces = [
                ids[i : i + _LONGEST] for ids in encoded for i in range(0, len(ids), _LONGEST)
            ]
            tally.update(
                lines=len(block),
                held_out=len(block) - len(kept),
                unknown=len(kept) - len(encoded),
                split=sum(len(ids) > _LONGEST for ids in encoded),
                tokens=sum(map(len, pieces)) + len(pieces),
            )
            buckets = defaultdict(list)
            for ids in pieces:
                width = WIDTHS[bisect_right(WIDTHS, len(ids))]
                buckets[width].append([len(ids), *ids, *[0] * (width - 1 - len(ids))])
            for width, members in buckets.items():
                data = np.array(members, dtype).tobytes()
                with (draft / f"{width}.bin").open("ab") as file:
                    file.write(data)
                checksum.update(data)
                rows[width] += len(members)
            bar.update(len(block))
        summary = {
            "rows": sorted(rows.items()),
            "dtype": dtype.str,
            "fingerprint": checksum.hexdigest(),
            "tally": tally,
        }
        (draft / _SUMMARY).write_text(json_line(summary))
    return [folder / _SUMMARY, *(folder / f"{width}.bin" for width in rows)]


class TokenFiles(Items):
    """Reads what `write_tokens` wrote. A request's items are rows of the bucket of its length."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / _SUMMARY).read_bytes())
        self.rows: dict[int, int] = dict(summary["rows"])  # by width, narrowest first
        self.tally: dict[str, int] = summary["tally"]
        self.fingerprint, self._dtype = summary["fingerprint"], summary["dtype"]
        # Open files keep this text, even if another run replaces them.
        self._files = {width: (folder / f"{width}.bin").open("rb") for width in self.rows}

    def __del__(self) -> None:
        for file in getattr(self, "_files", {}).values():
            file.close()

    def __getitem__(self, request: BatchRequest) -> TextBatch:
        width, rows = request.shape.length, torch.zeros(request.shape, dtype=torch.long)
        if len(request.items):
            # A mapping that outlived the batch would count every page read as this process's.
            stored = np.memmap(self._files[width], self._dtype, "r").reshape(-1, width)
            rows.numpy()[: len(request.items)] = stored[request.items]
        ids = [f"{width}-{row}" for row in request.items]
        return TextBatch(ids, tokens=rows[:, 1:].clone(), lengths=rows[:, 0].clone())
