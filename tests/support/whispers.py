"""Small random Whispers, saved as transformers saves real ones."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LANGUAGES = ("en", "zh", "de")
CONTROL = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm"),
        *("startofprev", "nospeech", "notimestamps"),
    )
]


def save_whisper(folder, *, is_multilingual=True, max_tokens=448, dim=16):
    """Its tokens are the 256 bytes, and each letter after a space."""
    merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    bpe = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(CONTROL)
    ids = {name[2:-2]: bpe.token_to_id(name) for name in CONTROL}
    config = transformers.WhisperConfig(
        d_model=dim,
        vocab_size=bpe.get_vocab_size() + 1501,
        max_target_positions=max_tokens,
        init_std=0.3,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
        **{f"{name}_token_id": ids["endoftext"] for name in ("pad", "bos", "eos")},
        decoder_start_token_id=ids["startoftranscript"],
        begin_suppress_tokens=None,
    )
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    bpe.save(str(folder / "tokenizer.json"))
    generation = {"is_multilingual": is_multilingual, "suppress_tokens": [bpe.token_to_id("[")]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
