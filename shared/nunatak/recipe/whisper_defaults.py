"""The heads, tokens and rates of a run that starts from Whisper's encoder."""

from typing import Any

from nunatak.config import Flags, Settings
from nunatak.errors import UserError
from nunatak.models.config import INNER_CTC_MODELS, HeadsConfig
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.make import TrainingText, named_tokenizer
from nunatak.text.words import has_unspaced
from nunatak.training.config import InitConfig
from nunatak.training.optim.config import OptimizerConfig, ScheduleConfig

MOST_FINE_TUNING_LR = 5e-4  # A config's rate above this is meant for training from scratch.
# A wider Whisper takes a lower rate: this over its width, which is 384 for whisper-tiny.
_WHISPER_LR_TIMES_WIDTH = 384 * 1.5e-4
_WHISPER_HEAD_LR_SCALE = 30.0
_MOST_WHISPER_WARMUP_STEPS = 200
_FEW_PIECES = 100


def lacks_heads(state: dict[str, Any]) -> bool:
    """True for an encoder alone, as Whisper's is. The flags then choose its heads and tokens."""
    return state.get("task") == "encoder"


def free_head_options(settings: Settings, config: InitConfig) -> set[str]:
    """The model flags that a run may set when it puts new heads on an encoder."""
    heads = settings[HeadsConfig]
    if heads.model not in ("ctc", *INNER_CTC_MODELS):
        raise UserError(
            f"--model {heads.model} has its own encoder, so it cannot use that of "
            f"{config.init_from}. Use --model ctc."
        )
    if config.init_vocabulary == "checkpoint":
        raise UserError(
            f"only the encoder of {config.init_from} is used, and that has no tokens. Leave out "
            "--init-vocabulary."
        )
    inner = ["inter_tokenizers"] if heads.model == "hc_ctc" else []
    return {*heads.options_in_use, *inner}


def with_whisper_defaults(
    settings: Settings, flags: Flags, width: int, has_new_heads: bool
) -> dict[str, Any]:
    """Replace the rates of a config that is meant for training from scratch. Flags still win."""
    if flags.get("enable_musan"):
        raise UserError(
            "--enable-musan true mixes stored features, and Whisper has others. Leave it out."
        )
    defaults: dict[str, Any] = {"enable_musan": False}
    if settings[InitConfig].freeze_layers is None:
        defaults["freeze_layers"] = 0  # These are the convolutions, which need no new learning.
    optimizer = settings[OptimizerConfig]
    if optimizer.optimizer != "scaled-adam":  # Its rates are on a scale of their own.
        if optimizer.lr > MOST_FINE_TUNING_LR:
            defaults["lr"] = round(_WHISPER_LR_TIMES_WIDTH / width, 6)
        if has_new_heads and optimizer.head_lr_scale == 1:
            defaults["head_lr_scale"] = _WHISPER_HEAD_LR_SCALE
    warmup = settings[ScheduleConfig].warmup_steps
    defaults["warmup_steps"] = min(warmup, _MOST_WHISPER_WARMUP_STEPS)
    return {name: v for name, v in defaults.items() if name not in flags}


def few_tokens(text: TrainingText) -> Tokenizer:
    """Tokens that an hour of speech can teach: a few pieces of an alphabet, or else characters."""
    signs = "".join(text.characters)
    is_alphabet = len(signs) <= _FEW_PIECES // 2 and not has_unspaced(signs)
    return named_tokenizer(str(_FEW_PIECES) if is_alphabet else "char", text)
