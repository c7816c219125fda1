"""wav2vec 2.0, HuBERT and WavLM, with a CTC output or with no head."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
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
    lacks_heads,
    with_heads,
)
from nunatak.models.pretrained.hub_export import ctc_parts, write_model
from nunatak.models.pretrained.hub_files import (
    ctc_weights,
    fitting_weights,
    read_audio_settings,
    read_json,
    read_weights,
)
from nunatak.models.pretrained.wav2vec2_vocabulary import Vocabulary, vocabulary_files
from nunatak.text.tokenizer import SPECIAL_SYMBOLS, Tokenizer
from nunatak.text.tokenizer.characters import CharTokenizer
from nunatak.text.tokenizer.make import TrainingText

_LR = 1e-4
_HEAD_LR_SCALE = 30.0
_UNSUPPORTED = ("enable_spec_aug", "enable_musan", "cr_ctc", "cuda_graphs")
_PROBE_SAMPLES = 32_000
_OLD_NAMES = {
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def _renamed_weights(folder: Path, model_type: str) -> dict[str, Tensor]:
    """A model with a head has its type before the encoder's names, and a bare encoder has not."""
    renamed = {}
    for name, tensor in read_weights(folder).items():
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        renamed[name.removeprefix(f"{model_type}.")] = tensor
    return renamed


@torch.no_grad()
def _probabilities_without_speech(network: Any, output: dict[str, Tensor]) -> list[float]:
    """Each output's mean probability over noise. Digital silence would not survive normalising."""
    with torch.random.fork_rng(devices=[]):  # converting must not change a run's random numbers
        torch.default_generator.manual_seed(0)
        hidden = network.eval()(torch.randn(1, _PROBE_SAMPLES)).last_hidden_state[0]
    return F.linear(hidden, **output).softmax(dim=1).mean(dim=0).tolist()


class Wav2Vec2Family(Family):
    """Models on raw waveforms, with or without CTC, whose encoders transformers builds."""

    features = Waveform
    model_types = tuple(ARCHITECTURES)
    changeable = frozenset()

    def convert(self, folder: Path, config: dict[str, Any]) -> State:
        if config.get("add_adapter"):
            raise UserError(f"{folder} holds a model with an output adapter. Use one without.")
        found = _renamed_weights(folder, config["model_type"])
        has_ctc = "lm_head.weight" in found
        network = build_network(config)
        weights = fitting_weights(found, network.state_dict(), folder)
        audio = read_audio_settings(folder, is_needed=has_ctc)
        features = Waveform(audio.get("sampling_rate", 16000))
        settings = {
            "network": {key: config[key] for key in NETWORK_KEYS if key in config},
            "normalizes": audio.get("do_normalize", True),
            "frame_shift": features.sample_rate // FRAMES_PER_SECOND,
        }
        if not has_ctc:
            return encoder_state("huggingface", HuggingFaceConfig(), settings, features, weights)
        network.load_state_dict(weights, assign=True)
        output = {name: found[f"lm_head.{name}"].float() for name in ("weight", "bias")}
        vocabulary = Vocabulary(
            folder / "vocab.json",
            table=read_json(folder / "vocab.json"),
            settings=read_json(folder / "tokenizer_config.json", is_needed=False),
            size=len(output["bias"]),
        )
        probe = partial(_probabilities_without_speech, network, output)
        blank = vocabulary.find_blank(config.get("pad_token_id") or 0, probe)
        symbols, rows = vocabulary.symbols_and_rows(blank)
        weights = ctc_weights(weights, output, rows)
        state = encoder_state("huggingface", HuggingFaceConfig(), settings, features, weights)
        return with_heads(state, HeadsConfig(model="huggingface"), CharTokenizer(symbols))

    def tuning_defaults(self, state: State, values: Values, flags: Values) -> dict[str, Any]:
        refused = (*_UNSUPPORTED, "lr_factor", "join_seconds")
        for name in sorted(flags):
            if flags[name] and (name in refused or name.startswith("spec_aug")):
                raise UserError(
                    f"{flag(name)} does not apply to a Hugging Face model. Leave it out."
                )
        rate = {"lr": _LR} if values["lr"] > MAX_FINE_TUNING_LR else {}
        if lacks_heads(state) and values["head_lr_scale"] == 1:
            rate["head_lr_scale"] = _HEAD_LR_SCALE
        return dict.fromkeys(_UNSUPPORTED, False) | {"join_seconds": None} | rate

    def default_tokenizer(self, old: Tokenizer | None, text: TrainingText) -> Tokenizer:
        """The model's characters in the text's letter case, and those that it lacks."""
        needed = text.char_tokenizer().text_symbols
        letters = "".join(needed).replace("ß", "")
        recase = str.lower if letters.islower() else str.upper if letters.isupper() else str
        own = [recase(s) if len(recase(s)) == 1 else s for s in old.text_symbols] if old else []
        return CharTokenizer([*SPECIAL_SYMBOLS, *dict.fromkeys([*own, *needed])])

    def to_huggingface(self, task: Any, folder: Path) -> None:
        encoder, output = ctc_parts(task)
        settings, tokenizer = encoder.settings(), task.tokenizer
        network = settings["network"]
        kind = network["model_type"]
        weights = {f"{kind}.{name}": tensor for name, tensor in encoder.state_dict().items()}
        weights |= {f"lm_head.{name}": tensor for name, tensor in output.state_dict().items()}
        vocabulary, tokenizer_settings = vocabulary_files(tokenizer)
        processor = {"processor_class": "Wav2Vec2Processor"}
        config = {
            "architectures": [f"{ARCHITECTURES[kind]}ForCTC"],
            "vocab_size": tokenizer.vocab_size,
            "pad_token_id": tokenizer.blank_id,
            "mask_time_prob": 0.0,  # Masking needs an embedding that we do not keep.
        }
        audio = {
            "feature_extractor_type": "Wav2Vec2FeatureExtractor",
            "sampling_rate": task.features.sample_rate,
            "do_normalize": settings["normalizes"],
            "return_attention_mask": network.get("feat_extract_norm") == "layer",
        }
        files = {
            "config.json": network | config,
            "preprocessor_config.json": processor | audio,
            "tokenizer_config.json": processor | tokenizer_settings,
            "vocab.json": vocabulary,
        }
        write_model(folder, weights, files)

    def encode_samples(self, model: Any, samples: Tensor) -> Mapping[str, Tensor]:
        hidden = model.encoder.unpadded(samples)
        return {"hidden": hidden, "log_probs": model.output(hidden).log_softmax(dim=-1)}
