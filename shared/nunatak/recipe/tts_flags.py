"""The flags of a text-to-speech recipe's train.py and synthesize.py."""

from dataclasses import dataclass

from nunatak.config import Flags, Settings, option, options_of, refuse_idle_flags
from nunatak.data.batching.config import BatchingConfig, FeedConfig, LoaderConfig
from nunatak.inference.synthesis.config import HeldOutConfig, SynthesisConfig, TextConfig
from nunatak.models.tts.config import TtsModelConfig
from nunatak.recipe.flags import LOOP_RULES, Script
from nunatak.recipe.icefall.data_flags import IcefallSamplerFlags, data_values
from nunatak.recipe.icefall.train_flags import TRAIN_ADVICE
from nunatak.runtime.checkpoints.config import WeightsConfig
from nunatak.runtime.precision import PrecisionConfig
from nunatak.runtime.ranks.config import LaunchConfig
from nunatak.tasks.tts.config import TtsLossConfig
from nunatak.training.config import SpeedConfig, TrainConfig
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig


@dataclass(frozen=True)
class TtsFeedConfig(FeedConfig):
    """Caching."""

    memory_gb: float = option(  # The default holds all of LJSpeech.
        3.0, "Cache a training set up to this size in each rank's RAM.", at_least=0, scope="host"
    )


@dataclass(frozen=True)
class TtsTrainConfig(TrainConfig):
    """Training."""

    average_period: int = option(  # A lower loss need not sound better, so this is off by default.
        0,
        "Steps between updates of the model average; 0 is off.",
        at_least=0,
        scope="run",
    )


def check_synthesis_flags(settings: Settings, flags: Flags) -> None:
    has_text = settings[TextConfig].is_given
    causes = {
        "seed": not settings[SynthesisConfig].use_prenet_dropout and "--use-prenet-dropout false",
        "lang_dir": "a checkpoint, which holds its tokens",
        **dict.fromkeys(("output", "save_mel"), not has_text and "no --text or --text-file"),
        **dict.fromkeys(("test_sets", "manifest_dir"), has_text and "a text of your own"),
    }
    refuse_idle_flags(flags, causes)


RECIPE_GROUPS = (TtsModelConfig, TtsLossConfig, OptimizerConfig, ScheduleConfig)
TRAIN_GROUPS = (
    TtsTrainConfig,
    *RECIPE_GROUPS,
    LoaderConfig,
    BatchingConfig,
    TtsFeedConfig,
    PrecisionConfig,
    SpeedConfig,
    LaunchConfig,
    IcefallSamplerFlags,
)
TRAIN_SCRIPT = Script(
    groups=TRAIN_GROUPS,
    common="config work_dir exp_dir world_size num_epochs max_steps max_duration optimizer lr "
    "schedule warmup_steps precision num_workers seed",
    rules=(data_values, *LOOP_RULES),
    chosen=lambda settings: {TtsModelConfig: options_of([TtsModelConfig])},
    advice=TRAIN_ADVICE,
)
SYNTHESIS_GROUPS = (TextConfig, HeldOutConfig, WeightsConfig, SynthesisConfig)
SYNTHESIS_SCRIPT = Script(
    groups=SYNTHESIS_GROUPS,
    common="text text_file output checkpoint epoch avg work_dir exp_dir test_sets max_seconds",
    rules=(check_synthesis_flags,),
)
