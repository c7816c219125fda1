"""A Hugging Face causal LM, such as GPT-2, as a scorer of transcripts."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nunatak.decoding.lm.units import Alphabet
from nunatak.decoding.neural.scorer import TextScorer, Window
from nunatak.decoding.search import Source
from nunatak.errors import UserError, describe
from nunatak.files import content_hash, digest
from nunatak.models.layers import length_mask
from nunatak.models.pretrained.hub_files import fetching, read_json, weight_files
from nunatak.text.asr_rules import change_case, is_unspaced
from nunatak.text.tokenizer import Tokenizer

MAX_CONTEXT = 1024  # tokens, which bounds the memory of one row's logits
_TOKENIZER_FILES = ["tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json"]
# Such keys of a config.json could make transformers fetch and run kernels, or read a pickle.
_UNSAFE_KEY = re.compile(r"^_|implementation|auto_map|transformers_weights")
_USE_CAUSAL = "Give --neural-lm a causal LM, such as openai-community/gpt2."


def as_sentence(text: str, *, recase: bool) -> str:
    """Write a transcript as the LM's training text is written: in sentence case, with a stop."""
    if recase:
        text = re.sub(r"\bi\b", "I", change_case(text, "lower"))
        text = change_case(text[:1], "upper") + text[1:]
    last = text[-1:] or " "
    if last in ".?!。？！":
        return text
    return text + ("。" if is_unspaced(last) and unicodedata.east_asian_width(last) == "W" else ".")


class HuggingFaceScorer(TextScorer):
    """It runs in float32, so that a score hardly depends on its batch."""

    def __init__(
        self, folder: Path, name: str, written_by: Tokenizer, device: torch.device
    ) -> None:
        files = [folder / "config.json", *weight_files(folder)]
        files += sorted({path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)})
        model, self._tokenizer = _load(folder, name)
        source = Source(name, digest([content_hash(path) for path in files if path.is_file()]))
        super().__init__(source, model.get_input_embeddings().num_embeddings, device)
        self._model = model.to(device).eval()
        self._context = min(getattr(model.config, "max_position_embeddings", 1 << 30), MAX_CONTEXT)
        starts = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        self._start = next((token for token in starts if token is not None), None)
        if self._start is None or not self._tokenizer.encode(".", add_special_tokens=False):
            raise UserError(f"{name} lacks a tokenizer with a start token. {_USE_CAUSAL}")
        letters = Alphabet(written_by).characters
        self._recase = not (any(map(str.isupper, letters)) and any(map(str.islower, letters)))

    def _windows(self, text: str) -> list[Window]:
        """Past the context, each window scores its second half."""
        tokens = self._tokenizer.encode(
            as_sentence(text, recase=self._recase),
            add_special_tokens=False,
            split_special_tokens=True,
            verbose=False,
        )
        tokens, size, half = [self._start, *tokens], self._context, self._context // 2
        later = range(size, len(tokens), size - half)
        return [Window(tokens[:size], 1), *(Window(tokens[i - half :][:size], half) for i in later)]

    def _score(self, tokens: Tensor, lengths: Tensor, contexts: Tensor) -> Tensor:
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        logits = self._model(inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
        scores = logits.gather(2, targets[..., None]).squeeze(2) - logits.logsumexp(dim=2)
        width = targets.size(1)
        is_scored = length_mask(lengths - 1, width) & ~length_mask(contexts - 1, width)
        return scores.where(is_scored, 0).sum(dim=1)


def download(name: str) -> Path:
    """Fetch only data: JSON, the tokenizer and safetensors."""
    from huggingface_hub import snapshot_download  # Slow to import, and seldom needed.

    with fetching(name):
        _config(Path(snapshot_download(name, allow_patterns=["config.json"])), name)  # Fail early.
        wanted = ["config.json", "model*.safetensors*", *_TOKENIZER_FILES]
        return Path(snapshot_download(name, allow_patterns=wanted))


def _config(folder: Path, name: str) -> dict[str, Any]:
    try:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    except ImportError:
        raise UserError("a Hugging Face LM needs: pip install transformers") from None
    config = _safe(read_json(folder / "config.json"))
    kind = str(config.get("model_type"))
    # BERT's type has a causal class too, which its masked weights do not fit.
    if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind) not in (config.get("architectures") or ()):
        raise UserError(
            f"{name} holds a {kind} model that is not one of transformers' causal LMs. "
            + _USE_CAUSAL
        )
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantized. Give --neural-lm the unquantized model.")
    return config


def _safe(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not _UNSAFE_KEY.search(key)}
    return {key: _safe(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _load(folder: Path, name: str) -> tuple[Any, Any]:
    settings = _config(folder, name)
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    try:
        config = AutoConfig.for_model(**settings)
        local: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **local)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            **local,
        )
    except Exception as error:  # transformers, tokenizers and safetensors each raise their own.
        raise UserError(f"{name}: cannot be loaded ({describe(error)}). Fetch it again.") from None
    model, report = loaded
    if report["missing_keys"]:
        raise UserError(f"{name} lacks the weight {min(report['missing_keys'])}. Fetch it again.")
    return model, tokenizer
