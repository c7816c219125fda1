"""The flags of a speech-recognition recipe's train.py, and the order in which they resolve."""

from collections.abc import Iterable
from pathlib import Path

from nunatak.config import Flags, Settings, flag, options_of
from nunatak.data.batching.config import (
    AugmentConfig,
    BatchingConfig,
    DeviceFeaturesConfig,
    FeedConfig,
    LoaderConfig,
    MixConfig,
    OnTheFlyConfig,
)
from nunatak.data.run import Folders
from nunatak.errors import UserError
from nunatak.files import read_records
from nunatak.models.config import MODEL_GROUPS
from nunatak.models.heads.config import LossConfig
from nunatak.recipe.flags import LOOP_RULES, Script
from nunatak.recipe.icefall.data_flags import IcefallInputFlags, IcefallSamplerFlags, data_values
from nunatak.recipe.icefall.train_flags import (
    TRAIN_ADVICE,
    IcefallModelFlags,
    IcefallTrainingFlags,
    NoamConfig,
    noam_values,
    translate_train_flags,
)
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.tasks.asr import flags as asr
from nunatak.tasks.asr.config import LanguageConfig, TokenizerConfig
from nunatak.training.config import InitConfig, SpeedConfig, TrainConfig
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig, lora_defaults


def _pinned_starting_model(settings: Settings, flags: Flags) -> Flags | None:
    """A Hub model's commit: the one that the run in exp/ began with, or else the current one."""
    if not (path := settings[InitConfig].init_from):
        return None
    from nunatak.models.pretrained.hub import Snapshot, is_pin_of  # These bring torch.
    from nunatak.models.pretrained.hub_files import hub_name

    if not (name := hub_name(path)):
        return None
    exp = settings[Folders].exp
    records = read_records(exp / "inputs.json") if any(exp.glob("*.pt")) else []
    earlier = str(records[0].get("init-from")) if records else ""
    pinned = Snapshot(earlier if is_pin_of(earlier, name) else name).pinned_name
    return {"init_from": Path(pinned).absolute()}


def _starting_model(settings: Settings, flags: Flags) -> Flags | None:
    """The shape of --init-from's model, and its family's defaults for fine-tuning."""
    if settings[InitConfig].init_from:
        from nunatak.recipe.finetune import starting_model_values  # It brings torch.

        values = starting_model_values(settings, flags)
        return {**values, **lora_defaults(settings, flags, values)}
    for name, value in vars(settings[InitConfig]).items():
        if value != getattr(InitConfig, name):
            raise UserError(f"{flag(name)} applies only with --init-from. Add that.")
    return None


def _chosen(settings: Settings) -> dict[type, Iterable[str]]:
    if settings[InitConfig].init_from:  # The model's shape is fixed.
        return {InitConfig: [*options_of([InitConfig]), "head_lr_scale", "language"]}
    return asr.listed_options(settings)


# A recipe's `build` is expected to read these. If it does not, their flags are refused.
RECIPE_GROUPS = (
    *MODEL_GROUPS,
    TokenizerConfig,
    LanguageConfig,
    LossConfig,
    OptimizerConfig,
    ScheduleConfig,
    AugmentConfig,
    MixConfig,
)
TRAIN_GROUPS = (
    TrainConfig,
    *RECIPE_GROUPS,
    InitConfig,
    LoaderConfig,
    BatchingConfig,
    OnTheFlyConfig,
    FeedConfig,
    DeviceFeaturesConfig,
    PrecisionConfig,
    SpeedConfig,
    LaunchConfig,
    NoamConfig,
    IcefallInputFlags,
    IcefallSamplerFlags,
)
TRAIN_SCRIPT = Script(
    groups=TRAIN_GROUPS,
    common="config work_dir exp_dir world_size num_epochs max_steps max_duration optimizer lr "
    "schedule warmup_steps precision num_workers seed init_from encoder model use_transducer "
    "causal cr_ctc tokenizer",
    rules=(
        asr.choose_encoder,
        _pinned_starting_model,
        _starting_model,
        asr.settle_heads,
        asr.settle_model,
        asr.check_loss_flags,
        asr.absolute_paths,
        data_values,
        noam_values,
        *LOOP_RULES,
    ),
    chosen=_chosen,
    advice=TRAIN_ADVICE,
    spellings=(IcefallModelFlags, IcefallTrainingFlags),
    translate=translate_train_flags,
)
