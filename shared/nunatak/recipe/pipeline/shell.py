"""The Python side of shared/stages.sh: `shell.py parse|remember RECIPE STATE...`.

`parse` lays the flags over the remembered values and the defaults, and prints the result as quoted
assignments. `remember` stores the script's variables, which it may have changed since.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from nunatak.config import Parser, as_text
from nunatak.data.workdir import WorkDir
from nunatak.errors import UserError, report_errors
from nunatak.recipe.find import recipe_name
from nunatak.recipe.pipeline.prepare_flags import (
    HELP_FLAGS,
    NOT_REMEMBERED,
    PrepareFlags,
    Texts,
    is_same,
    named,
    tagged,
)

_ABOUT = "Runs stages 0 download, 1 manifests and features, 2 tokens and language model."


def _read(flags: PrepareFlags, words: list[str], typed: list[str]) -> Texts:
    """A script may put flags of its own around those that the user `typed`. The last one wins."""
    for start in range(len(words)) if typed else ():
        if words[start : (end := start + len(typed))] == typed:
            return flags.read(words[:start]) | flags.read(typed) | flags.read(words[end:])
    return flags.read(words)


def _choose_stages(values: Texts, work: WorkDir) -> Texts:
    stage, features = values["stage"], values["features"]
    if int(stage) > min(int(values["stop_stage"]), 2):
        raise UserError(
            f"--stage {stage} selects nothing: prepare.sh has stages 0 to 2. train.py comes next."
        )
    if "/" in features:
        if not work.manifests.is_dir():
            raise UserError(f"{work.root} has no manifests. Run prepare.sh --features none first.")
        return {"stage": "1", "stop_stage": "1"}
    if features not in ("all", "none"):
        raise UserError(f"--features is {features!r}. Use all, none, or I/N for job I of N.")
    return {"stop_stage": "1"} if features == "none" else {}


def _superseded(values: Texts, given: Texts, remembered: Texts) -> set[str]:
    """The flags whose remembered values a new corpus or a new language model replaces."""
    names = set()
    if "corpus_dir" in given or values["demo"] == "true":
        if values["corpus_dir"] and values["demo"] == "true":
            raise UserError("give --demo true or --corpus-dir, not both.")
        names |= {"corpus_dir", "demo"}
        if not all(is_same(values[name], remembered.get(name, "")) for name in names):
            names.add("parts")
    if values.get("lm") and values.get("lm_text"):
        raise UserError("give --lm or --lm-text, not both.")
    if values.get("lm") and "lm_order" in given:
        raise UserError("--lm trains no model. Leave out --lm-order.")
    if given.keys() & {"lm", "lm_text"}:
        names |= {"lm", "lm_text"}
    return names | {"lm"} if "lm_order" in given else names


def _refuse_missing_inputs(values: Texts, corpus_may_be_file: bool) -> None:
    for name in ("lm", "lm_text") if int(values["stop_stage"]) >= 2 else ():
        if (path := values.get(name)) and path != "none" and not os.path.isfile(path):
            raise UserError(
                f"{path}: there is no such file. Check --{name.replace('_', '-')}, or give it '' "
                "to use the default."
            )
    exists = os.path.exists if corpus_may_be_file else os.path.isdir
    if (path := values["corpus_dir"]) and int(values["stage"]) <= 1 and not exists(path):
        kind = "file or folder" if corpus_may_be_file else "folder"
        raise UserError(f"{path}: there is no such {kind}. Check --corpus-dir.")


def _memory_of(recipe: Path, values: Texts) -> Texts:
    kept = {name: text for name, text in values.items() if name not in NOT_REMEMBERED}
    return {"recipe": recipe_name(recipe), **kept}


def parse(recipe: Path, state: Sequence[str]) -> Texts:
    """The variables that `parse_options` sets."""
    flags, words = PrepareFlags(recipe, state), tagged(state, "flag")
    if set(HELP_FLAGS) & set(words):
        parser = Parser(flags.groups, _ABOUT, "prepare.sh", values=flags.shown_defaults)
        return {"help_text": parser.format_help()}
    given = _read(flags, words, tagged(state, "typed"))
    values = flags.defaults | given
    work = WorkDir(Path(values["work_dir"] or recipe))
    values |= {"work_dir": str(work.root), **_choose_stages(values, work)}
    remembered = flags.remembered(work)
    fresh = given.keys() | _superseded(values, given, remembered)
    if remembered and int(values["stage"]) >= 2:
        corpus = {"corpus_dir", "demo", "parts"} if "corpus_dir" in fresh else set()
        flags.refuse_changes(values, fresh & {"exclude", *flags.module_options, *corpus}, work)
    if work.remembered().get("recipe") == recipe_name(recipe):
        values |= {name: text for name, text in remembered.items() if name not in fresh}
    _refuse_missing_inputs(values, bool(flags.variables.get("corpus_may_be_file")))
    return values | {
        "option_names": " ".join(values),
        "module_options": " ".join(flags.module_options),
        "given_options": " ".join(fresh),
        "has_memory": as_text(bool(remembered)),
        "is_saved": as_text(work.remembered() == _memory_of(recipe, values)),
    }


def remember(recipe: Path, state: Sequence[str]) -> None:
    values = dict(named(state, "variable"))
    WorkDir(Path(values["work_dir"])).store("prepare", _memory_of(recipe, values))


if __name__ == "__main__":
    # The shell evaluates the output, so nothing that a data module prints may reach it.
    with report_errors(), redirect_stdout(sys.stderr):
        action = parse if sys.argv[1] == "parse" else remember
        variables = action(Path(sys.argv[2]), sys.argv[3:]) or {}
    for name, text in variables.items():
        sys.stdout.buffer.write(os.fsencode(f"{name}={shlex.quote(text)}\n"))
