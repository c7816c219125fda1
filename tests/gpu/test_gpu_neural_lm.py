"""Rescoring, shallow fusion and LODR give on a GPU what they give on the CPU."""

import pytest
import torch

import nunatak
from nunatak.decoding.lm.train import train_ngram
from nunatak.runtime.checkpoints.file import load_checkpoint
from nunatak.text.tokenizer.loading import tokenizer_from_state
from support.neural_lms import save_gpt2, save_lm


@pytest.mark.parametrize(
    ("method", "lm_type", "fusion"),
    [
        ("ctc-beam-search", "gpt2", False),
        ("modified_beam_search", "rnn", False),
        ("ctc-beam-search", "transformer", True),
        ("modified_beam_search", "rnn", True),
    ],
)
def test_it_decodes_as_on_the_cpu(causal_checkpoint, real_data, tmp_path, method, lm_type, fusion):
    tokenizer = tokenizer_from_state(load_checkpoint(causal_checkpoint)["tokenizer"])
    path = tmp_path / "lm"
    save_gpt2(path) if lm_type == "gpt2" else save_lm(path, tokenizer, lm_type)
    train_ngram([tokenizer.text_symbols], 2, tmp_path / "lodr.arpa")
    options = {"method": method, "neural_lm": path, "neural_lm_fusion": fusion, "nbest": 4}
    options |= {"lodr_lm": tmp_path / "lodr.arpa", "beam_size": 4, "precision": "fp32"}
    on_gpu, on_cpu = (
        nunatak.Recognizer(causal_checkpoint, device=device, **options)
        .transcribe(real_data / "zipformer/wavs/digits-02.flac")
        .nbest
        for device in ("cuda", "cpu")
    )
    assert on_gpu == on_cpu and on_cpu[0] and torch.cuda.max_memory_allocated()
