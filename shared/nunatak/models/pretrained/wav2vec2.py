"""wav2vec 2.0, HuBERT and WavLM, with a CTC output."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.audio.features import FRAMES_PER_SECOND, Waveform
from nunatak.config import flag
from nunatak.errors import UserError
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.huggingface import (
    ARCHITECTURES,
    NETWORK_KEYS,
    HuggingFaceConfig,
    build_network,
)
from nunatak.models.pretrained.family import (
    MAX_FINE_TUNING_LR,
    Family,
    State,
    Values,
    encoder_state,
    with_heads,
)
from nunatak.models.pretrained.hub_files import read_json, read_weights
from nunatak.models.pretrained.wav2vec2_vocabulary import Vocabulary
from nunatak.runtime.migrations.checkpoints import split_weight_name
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, Tokenizer
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.make import TrainingText

_LR = 1e-4
_UNSUPPORTED = ("enable_spec_aug", "enable_musan", "cr_ctc", "cuda_graphs")
_PROBE_SAMPLES = 32_000
_NEVER = -1e4  # the bias of a special token that the model lacks
_OLD_NAMES = {
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def _ctc_weights(folder: Path) -> dict[str, Tensor]:
    weights = read_weights(folder)
    if "lm_head.weight" not in weights:
        raise UserError(f"{folder} has no CTC model: its weights lack lm_head. Use one that has.")
    renamed = {}
    for name, tensor in weights.items():
        head, _, rest = name.partition(".")
        for old, new in _OLD_NAMES.items():
            rest = rest.replace(old, new)
        if rest != "masked_spec_embed":
            renamed[f"output.{rest}" if head == "lm_head" else rest] = tensor.float()
    return renamed


@torch.no_grad()
def _probabilities_without_speech(
    folder: Path, config: dict[str, Any], weights: dict[str, Tensor]
) -> list[float]:
    """Each output's mean probability over noise. Digital silence would not survive normalising."""
    with torch.random.fork_rng(devices=[]):  # converting must not change a run's random numbers
        torch.default_generator.manual_seed(0)
        network = build_network(config).eval()
        try:
            network.load_state_dict(weights, strict=False, assign=True)
        except RuntimeError:
            raise UserError(
                f"{folder}: the weights do not fit config.json. Fetch both again."
            ) from None
        hidden = network(torch.randn(1, _PROBE_SAMPLES)).last_hidden_state[0]
    logits = hidden @ weights["output.weight"].T + weights["output.bias"]
    return logits.softmax(dim=1).mean(dim=0).tolist()


class Wav2Vec2Family(Family):
    """CTC models on raw waveforms, whose encoders transformers builds."""

    features = Waveform
    model_types = tuple(ARCHITECTURES)
    changeable = frozenset()

    def convert(self, folder: Path, config: dict[str, Any]) -> State:
        if config.get("add_adapter"):
            raise UserError(f"{folder} holds a model with an output adapter. Use one without.")
        weights = _ctc_weights(folder)
        audio = read_json(folder / "processor_config.json", is_needed=False).get(
            "feature_extractor"
        )
        audio = audio or read_json(folder / "preprocessor_config.json")
        vocabulary = Vocabulary(
            folder / "vocab.json",
            table=read_json(folder / "vocab.json"),
            settings=read_json(folder / "tokenizer_config.json", is_needed=False),
            size=len(weights["output.bias"]),
        )
        probe = partial(_probabilities_without_speech, folder, config, weights)
        blank = vocabulary.find_blank(config.get("pad_token_id") or 0, probe)
        symbols, rows = vocabulary.symbols_and_rows(blank)
        absent = [i for i, row in enumerate(rows) if row is None]
        for name, filling in (("output.weight", 0.0), ("output.bias", _NEVER)):
            weights[name] = weights[name][[row or 0 for row in rows]]
            weights[name][absent] = filling
        rate = audio.get("sampling_rate", 16000)
        settings = {
            "network": {key: config[key] for key in NETWORK_KEYS if key in config},
            "normalizes": audio.get("do_normalize", True),
            "frame_shift": rate // FRAMES_PER_SECOND,
        }
        weights = {split_weight_name(name): tensor for name, tensor in weights.items()}
        state = encoder_state("huggingface", HuggingFaceConfig(), settings, Waveform(rate), weights)
        return with_heads(state, HeadsConfig(model="huggingface"), CharTokenizer(symbols))

    def tuning_defaults(self, state: State, values: Values, flags: Values) -> dict[str, Any]:
        refused = (*_UNSUPPORTED, "lr_factor", "join_seconds")
        for name in sorted(flags):
            if flags[name] and (name in refused or name.startswith("spec_aug")):
                raise UserError(
                    f"{flag(name)} does not apply to a Hugging Face model. Leave it out."
                )
        rate = {"lr": _LR} if values["lr"] > MAX_FINE_TUNING_LR else {}
        return dict.fromkeys(_UNSUPPORTED, False) | {"join_seconds": None} | rate

    def default_tokenizer(self, old: Tokenizer | None, text: TrainingText) -> Tokenizer:
        """The model's characters in the text's letter case, and those that it lacks."""
        needed = text.char_tokenizer().text_symbols
        letters = "".join(needed).replace("ß", "")
        recase = str.lower if letters.islower() else str.upper if letters.isupper() else str
        own = [recase(s) if len(recase(s)) == 1 else s for s in old.text_symbols] if old else []
        return CharTokenizer([*SPECIAL_SYMBOLS, *dict.fromkeys([*own, *needed])])

    def encode_samples(self, model: Any, samples: Tensor) -> Mapping[str, Tensor]:
        hidden = model.encoder.unpadded(samples)
        return {"hidden": hidden, "log_probs": model.output(hidden).log_softmax(dim=-1)}
