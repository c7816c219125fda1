"""A whole Whisper as a Hugging Face folder, for transformers and the converters that read it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from safetensors import safe_open
from safetensors.torch import save_file

from nunatak.models.pretrained.family import Values
from nunatak.models.pretrained.hub_files import WEIGHT_NAMES
from nunatak.models.whisper.padding import FRAMES
from nunatak.text.languages import language_code
from nunatak.text.tokenizer import WORD_START
from nunatak.text.tokenizer.whisper import END, TRANSLATE, WhisperTokenizer

_TUNING = "nunatak_tuning"  # A key of the weights' metadata, which any later training drops.
_MAX_FIRST_TIMESTAMP = 50  # 1 s, as in OpenAI's decoding


def write_folder(task: Any, sizes: Mapping[str, int], folder: Path) -> None:
    """Write an `AsrTask`. `sizes` are its encoder's and decoder's, by config.json's names."""
    tokenizer, bins = task.tokenizer, task.features.width
    weights = {name: tensor.contiguous() for name, tensor in task.model.state_dict().items()}
    weights["encoder.embed_positions.weight"] = weights.pop("encoder.positions")
    frames = int(weights.pop("encoder.trained_frames"))
    tuning = json.dumps({"trained_frames": frames, "languages": tokenizer.languages})
    weights = {f"model.{name}": tensor for name, tensor in weights.items()}
    save_file(weights, folder / WEIGHT_NAMES[0], {"format": "pt", _TUNING: tuning})
    ids = {
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_id),
        "decoder_start_token_id": tokenizer.sos_id,
    }
    files = {
        "config.json": {
            "model_type": "whisper",
            "architectures": ["WhisperForConditionalGeneration"],
            "dtype": "float32",
            "vocab_size": tokenizer.vocab_size,
            "num_mel_bins": bins,
            "max_source_positions": FRAMES,
            **sizes,
            **ids,
        },
        "generation_config.json": ids | _generation(task.model.decoder, tokenizer, bool(frames)),
        "preprocessor_config.json": {
            "feature_extractor_type": "WhisperFeatureExtractor",
            "processor_class": "WhisperProcessor",
            "feature_size": bins,
            "sampling_rate": task.features.sample_rate,
        },
        **_tokenizer_files(tokenizer),
    }
    for name, content in files.items():
        text = json.dumps(content, indent=2, ensure_ascii=False)
        (folder / name).write_text(f"{text}\n", "utf-8")
    (folder / "merges.txt").write_text(f"#version: 0.2\n{tokenizer.state()['merges']}\n", "utf-8")


def _prompt(tokenizer: WhisperTokenizer) -> dict[str, str]:
    """Without a language, transformers detects it. It refuses both for an English-only model."""
    if not tokenizer.is_multilingual:
        return {}
    is_known = len(tokenizer.languages) == 1
    return {"task": "transcribe"} | ({"language": tokenizer.languages[0]} if is_known else {})


def _generation(decoder: Any, tokenizer: WhisperTokenizer, is_tuned: bool) -> dict[str, Any]:
    translate = tokenizer.find(TRANSLATE)
    control = [tokenizer.sos_id, *range(translate, tokenizer.no_timestamps_id)]
    settings = {
        "is_multilingual": tokenizer.is_multilingual,
        "max_length": decoder.max_tokens,
        "alignment_heads": decoder.alignment_heads,
        # A tuned model writes whatever symbols its labels had, as it does in our own search.
        "suppress_tokens": [*(() if is_tuned else decoder.suppressed), *control],
        "begin_suppress_tokens": [tokenizer.find(WORD_START), tokenizer.eos_id],
        "prev_sot_token_id": tokenizer.find("<|startofprev|>"),
        "no_timestamps_token_id": tokenizer.no_timestamps_id,
        "max_initial_timestamp_index": _MAX_FIRST_TIMESTAMP,
        "return_timestamps": False,
    }
    if tokenizer.is_multilingual:
        settings["lang_to_id"] = {f"<|{code}|>": i for code, i in tokenizer.language_ids.items()}
        settings["task_to_id"] = {"transcribe": tokenizer.transcribe_id, "translate": translate}
    return settings | _prompt(tokenizer)


def _tokenizer_files(tokenizer: WhisperTokenizer) -> dict[str, Any]:
    first, first_time = tokenizer.eos_id, tokenizer.no_timestamps_id + 1
    special = list(tokenizer.pieces[first:first_time])
    bpe = tokenizers.Tokenizer.from_str(tokenizer.bpe.to_str())
    bpe.add_special_tokens(special)
    # transformers takes the token after the last special one for <|0.00|>.
    bpe.add_tokens(list(tokenizer.pieces[first_time:]))
    by_piece = [(piece, i) for i, piece in enumerate(tokenizer.pieces)]
    return {
        "tokenizer.json": json.loads(bpe.to_str()),
        "tokenizer_config.json": {
            "tokenizer_class": "WhisperTokenizer",
            "processor_class": "WhisperProcessor",
            **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), END),
            "additional_special_tokens": special,
            "add_prefix_space": False,
            **_prompt(tokenizer),
        },
        # The older form, which transformers 4 and whisper.cpp's converter read.
        "vocab.json": dict(by_piece[: first + 1]),
        "added_tokens.json": dict(by_piece[first + 1 :]),
    }


def read_tuning(
    folder: Path, generation: Values, tokenizer: WhisperTokenizer
) -> tuple[int, WhisperTokenizer]:
    """The encoder's `trained_frames`, and the tokenizer in the languages that the folder names."""
    tuning: dict[str, Any] = {}
    if (path := folder / WEIGHT_NAMES[0]).is_file():
        with safe_open(path, "pt") as file:
            tuning = json.loads((file.metadata() or {}).get(_TUNING, "{}"))
    named = generation.get("language")
    codes = [language_code(named.strip("<|>"))] if isinstance(named, str) else []
    known = [c for c in codes or tuning.get("languages", ()) if c in tokenizer.language_ids]
    return tuning.get("trained_frames", 0), tokenizer.for_languages(known) if known else tokenizer
