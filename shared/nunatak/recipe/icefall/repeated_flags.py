"""icefall's decoding commands repeat the model's flags. Here they must match the checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from nunatak.config import as_text, flag, options_of, refuse_all
from nunatak.decoding.config import ChunkConfig
from nunatak.decoding.model import AcousticModel
from nunatak.decoding.neural.loading import load_lm
from nunatak.models.asr.model import AsrModel
from nunatak.models.config import TRANSDUCER_SIZES
from nunatak.models.encoders.zipformer.config import ZipformerConfig
from nunatak.recipe.icefall.lm_flags import RepeatedLmFlags
from nunatak.text.tokenizer.loading import read_sentencepiece


def _known_values(model: AcousticModel, trained_with: Mapping[str, Any]) -> dict[str, Any]:
    """What the checkpoint says of each flag. None stands for a part that the model lacks."""
    network = model.task.model
    values: dict[str, Any] = dict.fromkeys(options_of([ZipformerConfig])) | {"causal": False}
    values |= {f"use_{head}": head in network.heads for head in ("ctc", "transducer")}
    values["use_attention_decoder"] = network.decoder is not None
    if network.decoder is not None:
        values["attention_decoder_num_layers"] = network.config.num_decoder_layers
    if isinstance(network, AsrModel):
        values |= asdict(network.encoder.config)
        if "transducer" in network.heads:
            values |= {name: getattr(network.config, name) for name in TRANSDUCER_SIZES}
    if "cr_ctc" in trained_with:  # An imported model does not say how it was trained.
        values["use_cr_ctc"] = trained_with["cr_ctc"]
        if rate := trained_with["att_rate"]:
            values |= {"attention_decoder_loss_scale": rate, "ctc_loss_scale": round(1 - rate, 9)}
        if "transducer" in network.heads:
            values["ctc_loss_scale"] = trained_with["ctc_loss_scale"]
    return {name: value for name, value in values.items() if name not in options_of([ChunkConfig])}


def _lm_values(flags: Mapping[str, Any], model: AcousticModel) -> dict[str, Any]:
    """The same for the neural LM, which is read only if a flag describes it."""
    if not flags.keys() & options_of([RepeatedLmFlags]):
        return {}
    lm, _ = load_lm(flags["neural_lm"], model.tokenizer, torch.device("cpu"))
    config, sizes = lm.config, ("hidden_dim", "num_layers", "tie_weights")
    values = {f"rnn_lm_{name}": getattr(config, name) for name in sizes}
    values |= {"rnn_lm_embedding_dim": config.input_dim, "lm_vocab_size": lm.tokenizer.vocab_size}
    return values | dict.fromkeys(("lm_type", "nnlm_type"), config.lm_type)


def check_repeated_flags(
    flags: Mapping[str, Any], model: AcousticModel, trained_with: Mapping[str, Any]
) -> None:
    """Refuse, all at once, the flags that describe another model than the checkpoint's."""
    faults = []
    of_lm = _lm_values(flags, model)
    for name, value in (_known_values(model, trained_with) | of_lm).items():
        if flags.get(name) is not None and as_text(flags[name]) != as_text(value):
            has = "no such setting" if value is None else as_text(value)
            holder = flags["neural_lm"] if name in of_lm else model.path
            faults.append(
                f"{flag(name)} is {as_text(flags[name])}, and {holder} has {has}. Leave the "
                "flag out, or name another checkpoint."
            )
    path = flags.get("bpe_model")
    if path and read_sentencepiece(path).symbols != model.tokenizer.symbols:
        faults.append(f"--bpe-model {path} has other tokens than {model.path}. Leave the flag out.")
    refuse_all(faults)
