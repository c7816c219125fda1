"""Whisper with its decoder and its tokenizer."""

from pathlib import Path
from typing import Any

import torch

from nunatak.audio.whisper_features import WhisperFeatures
from nunatak.config import flag
from nunatak.errors import UserError, describe
from nunatak.models.asr.model import AsrModel
from nunatak.models.config import HeadsConfig
from nunatak.models.encoders.whisper import WhisperConfig, WhisperEncoder
from nunatak.models.pretrained.family import (
    MAX_FINE_TUNING_LR,
    Family,
    State,
    Values,
    encoder_state,
    with_heads,
)
from nunatak.models.pretrained.hub_files import fitting_weights, read_json, read_weights
from nunatak.models.pretrained.whisper_folder import read_tuning, write_folder
from nunatak.models.whisper.encoder import WholeWhisperEncoder
from nunatak.models.whisper.padding import FRAMES
from nunatak.text.tokenizer import Tokenizer
from nunatak.text.tokenizer.make import TrainingText
from nunatak.text.tokenizer.whisper import NO_TIMESTAMPS, START, TRANSLATE, WhisperTokenizer

# Our settings, and their names in config.json.
ENCODER_SIZES = {
    "dim": "d_model",
    "heads": "encoder_attention_heads",
    "feedforward_dim": "encoder_ffn_dim",
    "num_layers": "encoder_layers",
}
DECODER_SIZES = {
    "heads": "decoder_attention_heads",
    "feedforward_dim": "decoder_ffn_dim",
    "num_layers": "decoder_layers",
    "max_tokens": "max_target_positions",
}
_ENGLISH_ONLY_TOKENS = 51864
_FOR_NEW_HEADS = (
    "tokenizer piece_model lang_dir use_transducer use_ctc cr_ctc join_seconds ctc_dropout"
)
# The peak learning rate falls with the square of the width, to icefall's 1e-5 for the large sizes.
_TINY_LR, _TINY_DIM = 1e-4, 384
_SCALED_ADAM_FACTOR = 40  # Its rate is relative to the weights, whose RMS is about 1 / 40.
# These replace a config that is meant for training from scratch.
_TUNING_CONFIG = {
    "max_duration": 40.0,
    "warmup_steps": 100,
    "schedule": "cosine",
    "label_smoothing": 0.0,
    "freeze": ("decoder.embed_tokens",),
}
_EPOCHS = 4
_FULL_LR_ERROR = 40.0  # %. In a language that it knows well, the full learning rate does harm.


class WhisperFamily(Family):
    """Whisper of any size."""

    features = WhisperFeatures
    model_types = ("whisper",)
    changeable = frozenset({"dropout"})

    def convert(self, folder: Path, config: dict[str, Any]) -> State:
        found = {name.removeprefix("model."): t for name, t in read_weights(folder).items()}
        generation = config | read_json(folder / "generation_config.json", is_needed=False)
        tokenizer = _read_tokenizer(folder, generation)
        try:
            sizes = {ours: config[theirs] for ours, theirs in ENCODER_SIZES.items()}
            features = WhisperFeatures(num_mel_bins=config["num_mel_bins"])
            decoder = _decoder_settings(generation, tokenizer) if tokenizer else {}
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{folder / 'config.json'} is no Whisper's ({describe(error)}). Fetch it again."
            ) from None
        if tokenizer is None:
            with torch.device("meta"):
                alone = WhisperEncoder(WhisperConfig(), features.width, **sizes)
            found = {name.removeprefix("encoder."): tensor for name, tensor in found.items()}
            weights = fitting_weights(found, alone.state_dict(), folder)
            lacks = (
                f"{folder} has no tokenizer.json, nor vocab.json and merges.txt. Copy them from "
                "the Whisper that this one was made from"
            )
            return encoder_state("whisper", alone.config, sizes, features, weights) | {
                "lacks": lacks
            }
        heads = HeadsConfig(att_rate=1.0, num_decoder_layers=decoder["num_layers"])
        with torch.device("meta"):
            encoder = WholeWhisperEncoder(WhisperConfig(), features.width, decoder, **sizes)
            wanted = AsrModel(encoder, heads, [tokenizer]).state_dict()
        trained_frames, tokenizer = read_tuning(folder, generation, tokenizer)
        found["encoder.trained_frames"] = torch.tensor(trained_frames)
        if "encoder.embed_positions.weight" in found:
            found["encoder.positions"] = found["encoder.embed_positions.weight"]
        weights = fitting_weights(found, wanted, folder)
        state = encoder_state(
            "whole_whisper", encoder.config, encoder.settings(), features, weights
        )
        return with_heads(state, heads, tokenizer)

    def to_huggingface(self, task: Any, folder: Path) -> None:
        settings = task.model.encoder.settings()
        sizes = {theirs: settings[ours] for ours, theirs in ENCODER_SIZES.items()}
        sizes |= {theirs: settings["decoder"][ours] for ours, theirs in DECODER_SIZES.items()}
        write_folder(task, sizes, folder)

    def encoder_alone(self, state: State) -> State:
        """Under new heads it needs no padding, so it is the plainer encoder of the same weights."""
        state = super().encoder_alone(state)
        del state["model"]["positions"], state["model"]["trained_frames"]
        sizes = {name: state["encoder"]["settings"][name] for name in ENCODER_SIZES}
        return state | {"encoder": state["encoder"] | {"name": "whisper", "settings": sizes}}

    def tuning_defaults(self, state: State, values: Values, flags: Values) -> dict[str, Any]:
        given = [name for name in _FOR_NEW_HEADS.split() if flags.get(name)]
        if given or flags.get("init_vocabulary") == "new":
            raise UserError(
                f"{flag(given[0] if given else 'init_vocabulary')} does not fit Whisper's own "
                "decoder and tokens. Leave it out, or train new heads with --init-modules encoder."
            )
        if flags.get("enable_musan"):
            raise UserError(
                "--enable-musan true mixes stored features, and Whisper has others. Leave it out."
            )
        defaults: dict[str, Any] = {"enable_musan": False, "cr_ctc": False, "join_seconds": None}
        defaults |= {"tokenizer": None, "init_vocabulary": "checkpoint"}
        if values["freeze_layers"] is None:
            defaults["freeze_layers"] = 0  # Freezes the convolutions.
        if values["lr"] <= MAX_FINE_TUNING_LR:
            return defaults
        lr = _TINY_LR * min(1, _TINY_DIM / state["encoder"]["settings"]["dim"]) ** 2
        lr *= _SCALED_ADAM_FACTOR if flags.get("optimizer") == "scaled-adam" else 1
        defaults |= _TUNING_CONFIG | {"optimizer": "adamw", "lr": float(f"{lr:.1g}")}
        if "lr" not in flags:
            defaults["full_lr_error"] = _FULL_LR_ERROR
        if "batch_size" in flags:
            del defaults["max_duration"]  # It would replace that flag.
        if values["num_epochs"] and "max_steps" not in flags:
            defaults["num_epochs"] = min(values["num_epochs"], _EPOCHS)
        return defaults

    def default_tokenizer(self, old: Tokenizer | None, text: TrainingText) -> Tokenizer | None:
        return old


def _decoder_settings(generation: Values, tokenizer: WhisperTokenizer) -> dict[str, Any]:
    settings = {ours: generation[theirs] for ours, theirs in DECODER_SIZES.items()}
    layers, heads = range(settings["num_layers"]), range(settings["heads"])
    named = [pair for pair in generation.get("alignment_heads") or () if pair[0] in layers]
    upper_half = [[layer, head] for layer in layers[len(layers) // 2 :] for head in heads]
    suppressed = [i for i in generation.get("suppress_tokens") or () if 0 <= i < tokenizer.eos_id]
    return settings | {"alignment_heads": named or upper_half, "suppressed": suppressed}


def _read_tokenizer(folder: Path, generation: Values) -> WhisperTokenizer | None:
    try:
        if (path := folder / "tokenizer.json").is_file():
            spec = read_json(path)
            ids = spec["model"]["vocab"] | {t["content"]: t["id"] for t in spec["added_tokens"]}
            merges = [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
        elif (path := folder / "vocab.json").is_file():
            ids = read_json(path) | read_json(folder / "added_tokens.json")
            lines = (folder / "merges.txt").read_text("utf-8-sig").splitlines()
            merges = [line for line in lines if line and not line.startswith("#version")]
        else:
            return None
        size, first_time = generation["vocab_size"], ids[NO_TIMESTAMPS] + 1
        # Early tokenizers do not list the timestamps.
        by_id = {first_time + frame: f"<|{frame / 50:.2f}|>" for frame in range(FRAMES + 1)}
        by_id |= {i: piece for piece, i in ids.items()}
        if max(by_id) >= size or not ids[START] < ids[TRANSLATE]:
            raise ValueError(f"the model has {size} tokens, and it needs {max(by_id) + 1}")
        pieces = [by_id.get(i, f"<|unused-{i}|>") for i in range(size)]
        is_multilingual = generation.get("is_multilingual", size != _ENGLISH_ONLY_TOKENS)
        return WhisperTokenizer(pieces, merges, is_multilingual)
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise UserError(
            f"{path} is not this Whisper's tokenizer ({describe(error)}). Fetch it again."
        ) from None
