"""Rebuilding the task that a checkpoint names."""

from pathlib import Path
from typing import Any, TypeVar, cast

from nunatak.errors import UserError
from nunatak.runtime.checkpoints.file import load_weights
from nunatak.runtime.checkpoints.provenance import (
    code_changes,
    trained_with,
    users_code,
    warn_of_other_code,
)
from nunatak.runtime.user_code import class_path, import_class, trusted_name
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.base import Task
from nunatak.tasks.lm.task import LmTask
from nunatak.tasks.lora import plain_weights
from nunatak.tasks.tts.task import TtsTask

Kind = TypeVar("Kind", bound=Task)

TASKS: dict[str, type[Task]] = {"ctc": AsrTask, "lm": LmTask, "tts": TtsTask}
_REFUSALS: dict[type[Task], str] = {
    AsrTask: "is no ASR model. Use a checkpoint of a speech-recognition recipe",
    LmTask: "is no language model. Use a checkpoint of nunatak train-lm",
    TtsTask: "is no TTS model. Use a checkpoint of a text-to-speech recipe, such as ljspeech",
}


def load_task(
    state: dict[str, Any],
    path: Path,
    wanted: type[Kind],
    recipe: Path | None = None,
    *,
    averaged: bool | None = None,
    checks_code: bool = True,
) -> Kind:
    """The trained task in the checkpoint `state`, which was read from `path`, ready to evaluate.

    It must be a `wanted`. Classes that are not the library's are taken from the `recipe` folder.
    `averaged` chooses between averaged and plain weights. None takes the better on dev.
    LoRA's adapters are merged. The task shares its parameters' memory with `state`.
    `checks_code` warns if a model with a user's classes was trained with other code.
    """
    try:
        name = state["task"]
        if "lacks" in state:
            raise UserError(f"{state['lacks']}.")
        if name == "encoder":
            raise UserError(
                f"{path} is an encoder with no head, so it needs fine-tuning first. Give it "
                "to train.py as --init-from, and use that run's checkpoint."
            )
        known = TASKS | {class_path(wanted): wanted}
        kind = known.get(name) or import_class(trusted_name(name, path, recipe), Task)
        if not issubclass(kind, wanted):
            refusal = _REFUSALS.get(wanted, f"is no {wanted.__name__}")
            held = "language" if kind is LmTask else name
            raise UserError(f"{path} holds a {held} model, which {refusal}.")
        task = kind.from_description(state, path, recipe)
        weights = plain_weights(state, path, averaged)
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path}: the model's settings are incomplete or unknown ({error}). Use an unedited "
            "checkpoint, and a release as new as the one that wrote it."
        ) from None
    load_weights(task.model, weights, path, shares=True)
    own = [m for m in task.modules() if not m.__module__.startswith(("nunatak.", "torch."))]
    if own and checks_code:
        now = {"code": users_code(recipe, map(type, own))}
        warn_of_other_code(path, code_changes(trained_with(state), now))
    return cast(Kind, task.eval())
