"""Small random Whispers, saved as transformers saves real ones."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint

TOKENS = 9  # in each text of `talker`
# Each ends in silence, since the programs' features differ in a last frame that does not.
CLIPS = [
    np.float32(
        np.pad(0.1 * np.sin(np.arange(size) ** 1.2 * pitch) + noise.normal(0, 0.01, size), (0, 960))
    )
    for size, pitch, noise in [
        (40000, 0.02, np.random.default_rng(0)),
        (71360, 0.2, np.random.default_rng(1)),
    ]
]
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


def talker(folder, **options):
    """A random Whisper that writes a few letters, which depend on the audio, and then ends."""
    save_whisper(folder, **options)
    weights, spec = load_file(folder / "model.safetensors"), folder / "tokenizer.json"
    vocabulary = json.loads(spec.read_text())["model"]["vocab"]
    table, places = (weights[f"model.decoder.embed_{x}.weight"] for x in ("tokens", "positions"))
    table[:256] *= 0.1  # The bytes, the control tokens and the timestamps never win.
    table[len(vocabulary) :] *= 0.1
    table[vocabulary["["]] = 3 * table[256:].flip(0)[-26:].mean(dim=0)
    table[:, 0], places[:] = 0, 8 * places
    table[len(vocabulary), 0], places[:, 0] = 3, -4
    places[TOKENS + (3 if options.get("is_multilingual", True) else 1) :, 0] = 100
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_tuned(folder, languages):
    """The same weights, in a checkpoint that takes each clip at its true length."""
    state = load_checkpoint(local_checkpoint(folder))
    state["model"]["encoder.trained_frames"].fill_(700)
    state["tokenizer"]["languages"] = languages
    save_checkpoint(folder.parent / "tuned.pt", state)
    return folder.parent / "tuned.pt"
