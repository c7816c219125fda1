"""Scores hypotheses from any recogniser. Given two, it tests whether they really differ.

Each file is Kaldi text, NIST trn, JSONL, a table, icefall's recogs, or a transcript of ours.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nunatak.analysis.paired import paired_test
from nunatak.analysis.score import References
from nunatak.config import Parser, from_values, option
from nunatak.decoding.results import error_rate_text
from nunatak.errors import UserError
from nunatak.files import json_line
from nunatak.logs import log_to_terminal
from nunatak.text.asr_rules import Case, Punctuation, normalize_text
from nunatak.text.scoring import Metric, error_kinds, summary


@dataclass(frozen=True)
class ScoreConfig:
    """Scoring."""

    metric: Metric | None = option(
        None, "Score words or characters. The references' script decides by default."
    )
    format: Literal["text", "jsonl"] = option("text", "jsonl gives lines as in results.jsonl.")
    text_case: Case = option("upper", "Put all text into this letter case.")
    punctuation: Punctuation = option("remove", "Do this with the punctuation in all text.")


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    parser = Parser([ScoreConfig], __doc__, "nunatak score")
    parser.usage = "%(prog)s REF HYP [HYP2] [FLAGS]"
    flags, paths = parser.read_with_paths(argv)
    if len(paths) not in (2, 3):
        raise UserError("give the references, and one or two files of hypotheses: REF HYP [HYP2]")
    config = from_values(ScoreConfig, flags)
    rule = functools.partial(normalize_text, case=config.text_case, punctuation=config.punctuation)
    references = References(paths[0], rule, config.metric)
    systems = [references.score(path) for path in paths[1:]]
    for path, system in zip(paths[1:], systems, strict=True):
        kinds = error_kinds(system.scored)
        result: dict[str, Any] = {"set": str(paths[0]), "recogs": str(path)}
        result |= summary(system.scored, references.metric) | kinds
        result |= {"missing": system.missing, "extra": system.extra}
        lines = [
            f"{path}: {error_rate_text(result)}; " + ", ".join(f"{n} {k}" for k, n in kinds.items())
        ]
        if system is not systems[0]:
            test = paired_test(systems[0].scored, system.scored)
            result["paired"] = test._asdict() | {"significant": test.is_significant}
            lines += [
                f"{path} against {paths[1]}: {test}.",
                f"It is better on {test.better} utterances and worse on {test.worse}, of "
                f"{len(system.scored)}.",
            ]
        print(json_line(result).rstrip() if config.format == "jsonl" else "\n".join(lines))
    return 0
