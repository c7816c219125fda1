"""The encoder that the flags choose, and a model's state before its first step."""

from dataclasses import asdict
from typing import Any

import torch

from nunatak.audio.features import Features
from nunatak.data.batching.planned_data import PlannedData
from nunatak.data.run import Run
from nunatak.errors import UserError
from nunatak.models.asr.assembly import WholeModel, rebuild_encoder
from nunatak.models.asr.model import AsrModel
from nunatak.models.base import Encoded
from nunatak.models.config import EncoderConfig, HeadsConfig, ModelConfig
from nunatak.models.encoders.base import Encoder
from nunatak.models.encoders.registry import encoder_class
from nunatak.models.layers import FeatureNorm
from nunatak.models.pretrained.registry import family_of
from nunatak.recipe.finetune import needs_weights, take_over_weights
from nunatak.runtime.user_code import is_import_path
from nunatak.tasks.asr.flags import chosen_encoder
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.base import Task


def make_encoder(run: Run, features: Features) -> Encoder | WholeModel:
    """The untrained encoder that --encoder or --model names, or that of --init-from's model."""
    if run.starting_model:
        state, path = run.starting_model
        if "encoder" in state:
            config, now = state["encoder"]["config"], run.settings.plain("result")
            config = config | {name: now[name] for name in family_of(state).changeable & {*config}}
            changes = {"encoder": state["encoder"] | {"config": config}}
        else:
            changes = {"model_config": asdict(run[ModelConfig])}
        return rebuild_encoder(state | changes, path, run.recipe)
    if is_import_path(run[HeadsConfig].model):
        return WholeModel(config=run[ModelConfig], num_features=features.width)
    kind = encoder_class(run[EncoderConfig].encoder or chosen_encoder(run.settings))
    return kind(run[kind.Config], features.width)


def initialize(task: Task, data: PlannedData, run: Run) -> None:
    """Load and freeze --init-from's weights, or else fit each `FeatureNorm` to the training set.

    Call this before the optimiser is built, which must know what is frozen.
    """
    if isinstance(task, AsrTask) and run.starting_model:
        take_over_weights(task, run)
    elif not needs_weights(run):
        return
    elif isinstance(task, AsrTask):
        _check_model(task)
        task.model.fit_features(data.sample_frames())
    else:
        for norm in (module for module in task.modules() if isinstance(module, FeatureNorm)):
            norm.fit(data.sample_frames())


@torch.no_grad()
def _check_model(task: AsrTask) -> None:
    """Catch mistakes in a user's model that would otherwise show only after training."""
    model, lengths = task.model, torch.tensor([101, 50])
    own: Any = model.encoder if isinstance(model, AsrModel) else model
    if type(own).__module__.startswith("nunatak."):
        return
    frames = int(model.output_lengths(lengths).max())
    encoded = model.eval()(torch.zeros(2, 101, task.features.width), lengths)
    model.train()
    log_probs, wanted = getattr(encoded, "log_probs", None), (2, frames, task.tokenizer.vocab_size)
    if not isinstance(encoded, Encoded):
        fault = f"forward returns a {type(encoded).__name__}, not an Encoded"
    elif log_probs is None and encoded.hidden.size(1) != frames:
        fault = f"for 101 frames it gives {encoded.hidden.size(1)}, but output_lengths {frames}"
    elif log_probs is not None and log_probs.shape != wanted:
        fault = (
            f"for 101 frames its log_probs are {tuple(log_probs.shape)}, but by output_lengths "
            f"and vocab_size they should be {wanted}"
        )
    elif log_probs is not None and not log_probs[0].logsumexp(dim=-1).abs().max() < 1e-2:
        fault = "its log_probs are not normalised, as log_softmax makes them"
    elif own is not model and not _can_be_rebuilt(own, task.features):
        fault = (
            "decoding could not rebuild it as Class(Class.Config(...), num_features, **settings)"
        )
    else:
        return
    raise UserError(f"{type(own).__name__}: {fault}. See docs/changing-a-recipe.md.")


def _can_be_rebuilt(encoder: Encoder, features: Features) -> bool:
    try:
        config = encoder.Config(**asdict(encoder.config))
        again = type(encoder)(config, features.width, **encoder.settings())
    except (AttributeError, TypeError):
        return False
    shapes = [{k: t.shape for k, t in each.state_dict().items()} for each in (encoder, again)]
    return shapes[0] == shapes[1]
