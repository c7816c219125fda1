"""A whole Whisper's encoder and decoder, as sherpa-onnx's `from_whisper` runs them.

sherpa-onnx decodes one utterance at a time. It takes inputs and outputs by position, and hands the
keys and values on without reading them, so their layout is ours to choose.
"""

import base64
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nunatak.inference.export.onnx_model import Graph, Inputs, OnnxFiles, Pairs, RunOnnx
from nunatak.inference.export.whole_graphs import Part, gliding_tones, model_facts
from nunatak.models.whisper.padding import key_bias
from nunatak.tasks.asr.task import AsrTask
from nunatak.text.tokenizer import WORD_START
from nunatak.text.tokenizer.foreign_vocabulary import piece_bytes
from nunatak.text.tokenizer.whisper import TRANSLATE, WhisperTokenizer

# Each pair has the feature frames of a signal, and the zeros that sherpa-onnx appends to them.
_TRACED, _CHECKED = (83, 1000), ((130, 1), (2949, 51))
_CHECKED_STEPS = (4, 1, 1, 26)  # tokens in each call
_NEVER = -1e4  # a logit
_CROSS = ["n_layer_cross_k", "n_layer_cross_v"]
_CACHES = ["n_layer_self_k_cache", "n_layer_self_v_cache"]


def _halves(task: AsrTask) -> tuple[Any, Any]:
    """The `WholeWhisperEncoder` and the `WhisperDecoder`."""
    return task.model.encoder, task.model.decoder


def whisper_graphs(task: AsrTask) -> OnnxFiles:
    tokenizer = task.tokenizer
    assert isinstance(tokenizer, WhisperTokenizer)
    pieces = tokenizer.pieces[: tokenizer.eos_id]
    texts = (base64.b64encode(piece_bytes(piece)).decode() for piece in pieces)
    language = tokenizer.languages[0] if len(tokenizer.languages) == 1 else ""  # "" detects it.
    files = 'encoder="encoder.onnx", decoder="decoder.onnx", tokens="tokens.txt"'
    return OnnxFiles(
        graphs=[_encoder_graph(task, tokenizer), _decoder_graph(task)],
        tokens="".join(f"{text} {i}\n" for i, text in enumerate(texts) if text),
        calls=[f'OfflineRecognizer.from_whisper({files}, language="{language}")'],
    )


def _metadata(task: AsrTask, tokenizer: WhisperTokenizer) -> dict[str, Any]:
    decoder, languages = _halves(task)[1], tokenizer.language_ids
    prompt = [tokenizer.sos_id]
    if tokenizer.is_multilingual:
        prompt += [min(languages.values()), tokenizer.transcribe_id]
    return model_facts(task) | {
        "model_type": "whisper",
        "n_mels": task.features.width,
        "n_vocab": tokenizer.vocab_size,
        "n_text_layer": len(decoder.layers),
        "n_text_ctx": decoder.max_tokens,
        "n_text_state": decoder.embed_tokens.embedding_dim,
        "n_alignment_heads": len(decoder.alignment_heads),
        "is_multilingual": int(tokenizer.is_multilingual),
        "all_language_codes": ",".join(languages),
        "all_language_tokens": ",".join(map(str, languages.values())),
        "sot_sequence": ",".join(map(str, prompt)),
        "sot": tokenizer.sos_id,
        "eot": tokenizer.eos_id,
        "blank_id": tokenizer.find(WORD_START),
        "translate": tokenizer.find(TRANSLATE),
        "transcribe": tokenizer.transcribe_id,
        "no_timestamps": tokenizer.no_timestamps_id,
        "no_speech": tokenizer.no_speech_id,
    }


def _as_sherpa_scales(features: Tensor, zeros: int) -> Inputs:
    decades = features.mT / math.log(10)
    return {"mel": F.pad((decades.maximum(decades.max() - 8) + 4) / 4, (0, zeros))}


def _cross(decoder: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """The cross-attention's keys and values, each (layers, heads, frames, head dimension)."""
    pairs = [layer.encoder_attn.keys_and_values(hidden) for layer in decoder.layers]
    return tuple(torch.cat(side) for side in zip(*pairs, strict=True))


def _encoder_graph(task: AsrTask, tokenizer: WhisperTokenizer) -> Graph:
    encoder, decoder = _halves(task)

    def encode(mel: Tensor) -> tuple[Tensor, ...]:
        # sherpa-onnx appends up to 10 s of zeros, which are not silence on this scale and make an
        # untouched model loop. So they are cut off, and the encoder pads as it does in nunatak.
        ends = torch.arange(1, mel.size(2) + 1) * (mel[0].abs().amax(dim=0) > 0)
        length = ends.max().clamp(min=1)
        features = (4 * mel[:, :, :length] - 4).transpose(1, 2) * math.log(10)
        return _cross(decoder, encoder(features, length[None])[0])

    def both_outputs(run: RunOnnx) -> Pairs:
        for frames, zeros in _CHECKED:
            features, lengths = gliding_tones(task, [frames]).values()
            wanted = _cross(decoder, encoder(features, lengths)[0])
            for found, each in zip(run(_as_sherpa_scales(features, zeros)), wanted, strict=True):
                yield found[-1].flatten(0, 1), each[-1].flatten(0, 1)

    projections = (getattr(a.encoder_attn, f"{x}_proj") for a in decoder.layers for x in "kv")
    return Graph(
        name="encoder",
        module=Part(nn.ModuleList([encoder, *projections]), encode),
        inputs=_as_sherpa_scales(gliding_tones(task, _TRACED[:1])["x"], _TRACED[1]),
        outputs=_CROSS,
        free_axes={"mel": {2: "T"}} | {name: {2: "T_out"} for name in _CROSS},
        metadata=_metadata(task, tokenizer),
        both_outputs=both_outputs,
        gives_tokens=False,
    )


class _Step(nn.Module):
    """The decoder on the tokens from position `offset` on.

    Its caches are (layers, 1, tokens, dim). They come in as zeros of full length, and go out cut to
    the tokens so far. The last output is the alignment heads' attention, for token timestamps.
    """

    def __init__(self, decoder: Any, is_tuned: bool) -> None:
        super().__init__()
        self.decoder, self._is_tuned = decoder, is_tuned
        # sherpa-onnx suppresses no tokens, so the graph does it.
        self.penalty = torch.zeros(decoder.embed_tokens.num_embeddings)
        self.penalty[[] if is_tuned else list(decoder.suppressed)] = _NEVER

    def forward(
        self,
        tokens: Tensor,
        past_keys: Tensor,
        past_values: Tensor,
        cross_keys: Tensor,
        cross_values: Tensor,
        offset: Tensor,
    ) -> tuple[Tensor, ...]:
        decoder, frames = self.decoder, cross_keys.size(2)
        bias = key_bias(offset * 0 + frames, frames) if self._is_tuned else 0
        places = offset + torch.arange(tokens.size(1))
        is_visible = torch.arange(offset[0] + tokens.size(1)) <= places[:, None]  # type: ignore[call-overload]
        table = decoder.embed_tokens.weight.t()  # Used twice, so that the file holds it once.
        x = table.index_select(1, tokens[0]).t()[None] + decoder.embed_positions(places)
        past = [cache[:, :, : offset[0]] for cache in (past_keys, past_values)]
        keys, values, attention = [], [], []
        for i, layer in enumerate(decoder.layers):
            own, cross, normed = layer.self_attn, layer.encoder_attn, layer.self_attn_layer_norm(x)
            keys.append(torch.cat([past[0][i], own.k_proj(normed)], dim=1))
            values.append(torch.cat([past[1][i], own.v_proj(normed)], dim=1))
            shape = (1, -1, own.heads, own.k_proj.out_features // own.heads)
            by_head = (side[i].view(shape).transpose(1, 2) for side in (keys, values))
            x = x + own.attend(normed, *by_head, is_visible)
            queries = cross.queries(layer.encoder_attn_layer_norm(x)) / math.sqrt(shape[3])
            attention.append((queries @ cross_keys[i].transpose(1, 2) + bias).softmax(dim=3))
            x = x + cross.out_proj((attention[i] @ cross_values[i]).transpose(1, 2).flatten(2))
            x = x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
        aligning = torch.stack([attention[i][:, head] for i, head in decoder.alignment_heads], 1)
        logits = decoder.layer_norm(x) @ table + self.penalty
        return logits, torch.stack(keys), torch.stack(values), aligning


def _decoder_graph(task: AsrTask) -> Graph:
    encoder, decoder = _halves(task)
    step = _Step(decoder, is_tuned=not encoder.needs_padding)
    names = ["tokens", *(f"in_{name}" for name in _CACHES), *_CROSS, "offset"]
    outputs = ["logits", *(f"out_{name}" for name in _CACHES), "cross_attention_weights"]
    empty = torch.zeros(len(decoder.layers), 1, decoder.max_tokens, encoder.dim)
    generator = torch.Generator().manual_seed(0)
    count = min(sum(_CHECKED_STEPS), decoder.max_tokens)
    tokens = torch.randint(task.tokenizer.eos_id, (1, count), generator=generator)

    @torch.no_grad()
    def encoded(frames: int) -> tuple[Tensor, Tensor]:
        return encoder(*gliding_tones(task, [frames]).values())

    def both_outputs(run: RunOnnx) -> Pairs:
        hidden, lengths = encoded(_CHECKED[0][0])
        wanted = decoder.logits(decoder(tokens, hidden, key_bias(lengths, hidden.size(1))))[0]
        caches, cross, first = [empty, empty], _cross(decoder, hidden), 0
        for size in _CHECKED_STEPS:
            inputs = tokens[:, first : first + size], *caches, *cross, torch.tensor([first])
            logits, *caches, _ = run(dict(zip(names, inputs, strict=True)))
            is_free = step.penalty == 0
            yield logits[0][:, is_free], wanted[first : first + size, is_free]
            first += size

    with torch.no_grad():
        cross = _cross(decoder, torch.zeros(1, encoder.output_lengths(_TRACED[0]), encoder.dim))
    traced = tokens[:, :3], empty, empty.clone(), *cross, torch.tensor([2])
    return Graph(
        name="decoder",
        module=step,
        inputs=dict(zip(names, traced, strict=True)),
        outputs=outputs,
        free_axes={
            **{name: {1: "U"} for name in ("tokens", "logits")},
            **{f"{side}_{name}": {2: f"U_{side}"} for side in ("in", "out") for name in _CACHES},
            **{name: {2: "T"} for name in _CROSS},
            outputs[-1]: {2: "U", 3: "T"},
        },
        metadata={},
        both_outputs=both_outputs,
    )
