"""Which output of a Hugging Face model is the blank, and which language its vocabulary is for."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from nunatak.errors import UserError
from nunatak.models.pretrained import huggingface
from nunatak.models.pretrained.huggingface import local_checkpoint
from nunatak.runtime.checkpoints.file import load_checkpoint

FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>", "|", "A", "B"]
SWAPPED = ["<pad>", "<s>", *FAIRSEQ[2:]]
OURS = ["<blk>", "<sos/eos>", "<unk>", "▁", "A", "B"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def numbered(symbols):
    return {symbol: row for row, symbol in enumerate(symbols)}


def tiny_model(size, favourite=None, **settings):
    """Output i has the bias i / 100, but a trained blank is imitated by a large one."""
    torch.manual_seed(size)
    config = transformers.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        conv_dim=(2,) * 7,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=1,
        vocab_size=size,
        **settings,
    )
    model = transformers.Wav2Vec2ForCTC(config)
    model.lm_head.bias.data = torch.arange(size) / 100
    if favourite is not None:
        model.lm_head.bias.data[favourite] += 8
    return model


def save(folder, model, vocabulary, **tokenizer_settings):
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_settings))
    return folder


def converted(folder):
    """The symbols, and the row of the original output layer that each one has."""
    state = load_checkpoint(local_checkpoint(folder))
    [biases] = [t.tolist() for name, t in state["model"].items() if name.endswith("output.bias")]
    return state["tokenizer"]["symbols"], [round(b % 8 * 100) if b >= 0 else None for b in biases]


@pytest.mark.parametrize(
    ("symbols", "pad_token_id", "favourite", "rows"),
    [
        (SWAPPED, 0, 0, [0, 1, 3, 4, 5, 6]),
        (FAIRSEQ, 1, 0, [0, 1, 3, 4, 5, 6]),
        (FAIRSEQ, 0, 0, [0, 1, 3, 4, 5, 6]),
        (FAIRSEQ, 1, 1, [1, 0, 3, 4, 5, 6]),
        (FAIRSEQ, 0, 1, [1, 0, 3, 4, 5, 6]),
        (FAIRSEQ, 1, None, [1, 0, 3, 4, 5, 6]),
        (FAIRSEQ, 1, 4, [1, 0, 3, 4, 5, 6]),
        (["|", "A", "B", "<unk>", "<pad>"], 0, None, [4, None, 3, 0, 1, 2]),
        (["<pad>", "|", "A", "B", "<blank>"], 0, 4, [4, 0, None, 1, 2, 3]),
    ],
    ids=[
        "converted fully",
        "converted without the swap",
        "only the config swapped",
        "fine-tuned in transformers",
        "the config is wrong",
        "untrained",
        "writes spaces in silence",
        "the config names a letter",
        "a blank of its own",
    ],
)
def test_the_blank_is_the_one_that_the_model_uses(tmp_path, symbols, pad_token_id, favourite, rows):
    model = tiny_model(len(symbols), favourite, pad_token_id=pad_token_id)
    folder, random_state = save(tmp_path / "model", model, numbered(symbols)), torch.get_rng_state()
    assert converted(folder) == (OURS, rows)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_copy_from_an_earlier_conversion_is_not_reused(tmp_path, monkeypatch):
    folder = save(tmp_path / "model", tiny_model(7), numbered(FAIRSEQ))
    current = local_checkpoint(folder)
    monkeypatch.setattr(huggingface, "_LAYOUT", 1)
    assert local_checkpoint(folder) != current


@pytest.mark.parametrize(
    ("languages", "settings"),
    [(["eng"], {}), (["eng"], {"target_lang": "eng"}), (["fra", "eng"], {"target_lang": "eng"})],
)
def test_a_vocabulary_nested_by_language(tmp_path, languages, settings):
    tables = {"eng": numbered(SWAPPED), "fra": numbered([*SWAPPED, "É"])}
    vocabulary = {language: tables[language] for language in languages}
    folder = save(tmp_path / "model", tiny_model(7), vocabulary, **settings)
    assert converted(folder) == (OURS, [0, 1, 3, 4, 5, 6])


@pytest.mark.parametrize("settings", [{}, {"target_lang": "fra"}, {"target_lang": "deu"}])
def test_the_advice_for_several_languages_works(tmp_path, settings):
    adapters = {"adapter_attn_dim": 2, "do_stable_layer_norm": True, "feat_extract_norm": "layer"}
    tables = {"eng": numbered(SWAPPED), "fra": numbered([*SWAPPED, "É"])}
    source = save(tmp_path / "mms", tiny_model(7, **adapters), tables, **settings)
    adapter = {name: t.data for name, t in tiny_model(8, **adapters)._get_adapters().items()}
    safetensors.torch.save_file(adapter, source / "adapter.fra.safetensors")
    with pytest.raises(UserError, match="lists 2 languages, such as eng, fra") as refusal:
        local_checkpoint(source)

    advice = str(refusal.value).partition("\n")[2]
    exec(advice, {"model": source, "language": "fra", "folder": tmp_path / "fra"})
    assert converted(tmp_path / "fra") == ([*OURS, "É"], [0, 1, 3, 4, 5, 6, 7])
    weights = load_checkpoint(local_checkpoint(tmp_path / "fra"))["model"]
    name = "layers.0.adapter_layer.linear_1.weight"
    [found] = [tensor for key, tensor in weights.items() if key.endswith(name)]
    assert torch.equal(found, adapter[f"wav2vec2.encoder.{name}"])


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_stray_weights_file_is_not_read(tmp_path, is_sharded):
    model = tiny_model(len(SWAPPED), 0)
    folder = save(tmp_path / "model", model, numbered(SWAPPED))
    if is_sharded:
        (folder / "model.safetensors").unlink()
        model.save_pretrained(folder, max_shard_size="2KB")
    stray = {"lm_head.bias": torch.full([len(SWAPPED)], 0.5)}
    for name in ("model_old.safetensors", "model-99999-of-99999.safetensors"):
        safetensors.torch.save_file(stray, folder / name)
    assert converted(folder)[1] == [0, 1, 3, 4, 5, 6]
    min(folder.glob("model-0*" if is_sharded else "model.safetensors")).unlink()
    with pytest.raises(UserError, match="is not beside it" if is_sharded else "has neither"):
        converted(folder)
