"""Score hypotheses from any recogniser. Two systems also get a paired significance test.

Each file is Kaldi text, NIST trn, STM or CTM, a JSONL manifest, a table, icefall's recogs, or a
transcript of ours.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nunatak.config import Parser, from_values, option, refuse_idle_flags
from nunatak.errors import UserError
from nunatak.evaluation.paired import paired_test
from nunatak.evaluation.results import error_rate_text
from nunatak.evaluation.score import Scorer, metric_by_script, read_sides, read_speakers
from nunatak.evaluation.transcripts.read import PlainForm, Reader
from nunatak.files import json_line
from nunatak.logs import log_to_terminal
from nunatak.text.alignment import EDIT_DISTANCE, SCLITE
from nunatak.text.asr_rules import Case, Punctuation, normalize_text
from nunatak.text.languages import CODES, language_code
from nunatak.text.scoring import Metric, error_kinds, summary
from nunatak.text.spoken import describe_spoken_form, spoken_form


@dataclass(frozen=True)
class ScoreConfig:
    """Scoring."""

    metric: Metric | None = option(
        None, "WER or CER. Chosen by the references' script if not given."
    )
    format: Literal["text", "jsonl"] = option("text", "jsonl gives lines as in results.jsonl.")
    text_case: Case = option("upper", "Case normalisation of both sides.")
    punctuation: Punctuation = option("remove", "Punctuation normalisation of both sides.")
    language: str | None = option(
        None, "Spell out numbers in this language on both sides, as decode.py does for Whisper."
    )
    read_as: PlainForm | None = option(
        None, "Force the format: Kaldi text, or one sentence per line without ids."
    )
    ref_column: str | None = option(None, "Column or JSON key that holds the references.")
    hyp_column: str | None = option(None, "Column or JSON key that holds the hypotheses.")
    utt2spk: Path | None = option(None, "Kaldi utt2spk, for the per-speaker bootstrap.")
    alignment: Literal["edit-distance", "sclite"] | None = option(
        None, "Alignment costs. If not given, sclite for trn, STM or CTM references."
    )


def main(argv: Sequence[str]) -> int:
    log_to_terminal()
    parser = Parser([ScoreConfig], __doc__, "nunatak score")
    parser.usage = "%(prog)s REF HYP [HYP2] [FLAGS]"
    flags, paths = parser.read_with_paths(argv)
    if len(paths) not in (2, 3):
        raise UserError("give the references, and one or two files of hypotheses: REF HYP [HYP2]")
    config = from_values(ScoreConfig, flags)
    rule = functools.partial(normalize_text, case=config.text_case, punctuation=config.punctuation)
    notes = {}
    if config.language:
        refuse_idle_flags(flags, dict.fromkeys(("text_case", "punctuation"), "--language"))
        if (code := language_code(config.language)) not in CODES:
            raise UserError(f"--language is {config.language!r}. Give a code, such as en.")
        rule = functools.partial(spoken_form, language=code)
        notes["text_rule"] = describe_spoken_form(code)
    references, hypotheses = read_sides(
        paths,
        Reader("ref", config.ref_column, config.read_as),
        Reader("hyp", config.hyp_column, config.read_as),
    )
    is_sclite = config.alignment == "sclite" if config.alignment else references.is_nist
    scorer = Scorer(
        normalize=rule,
        metric=config.metric or metric_by_script(references),
        costs=SCLITE if is_sclite else EDIT_DISTANCE,
        speakers=read_speakers(paths, config.utt2spk),
    )
    systems = scorer.score(references, hypotheses)
    if config.utt2spk and not any(row.id in scorer.speakers for row in systems[0].scored):
        raise UserError(
            f"{config.utt2spk} has none of the ids of {paths[0]}, such as "
            f"{systems[0].scored[0].id}. Give the utt2spk of these utterances."
        )
    for path, system in zip(paths[1:], systems, strict=True):
        kinds = error_kinds(system.scored)
        result: dict[str, Any] = {"set": str(paths[0]), "recogs": str(path)}
        result |= summary(system.scored, scorer.metric) | kinds
        result |= {"missing": system.missing, "extra": system.extra} | notes
        counts = ", ".join(f"{n} {kind}" for kind, n in kinds.items())
        rules = (f"scored with {text}" for text in notes.values())
        lines = ["; ".join([f"{path}: {error_rate_text(result)}", counts, *rules])]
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
