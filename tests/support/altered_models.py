"""Altered copies of the trained model, for tests of searches."""

from helpers import WORDS
from nunatak.runtime.checkpoints.file import load_checkpoint, save_checkpoint
from nunatak.text.tokenizer.loading import tokenizer_from_state


def save_misspelling_model(trained, path):
    """The model of the `trained` fixture, changed so that it misspells SUGAR."""
    state = load_checkpoint(trained / "exp/best-valid-loss.pt")
    tokenizer = tokenizer_from_state(state["tokenizer"])
    used = tokenizer.encode(" ".join(WORDS))
    right = tokenizer.encode("SUGAR")[0]
    wrong = next(i for i, s in enumerate(tokenizer.symbols) if s[0] == "▁" and i not in used)
    weights, biases = state["model"]["output.weight"], state["model"]["output.bias"]
    weights[wrong], biases[wrong] = weights[right], biases[right] + 1
    save_checkpoint(path, state)
    return path


def save_attention_only_model(trained, path):
    """The model of the `trained` fixture, without its CTC output."""
    state = load_checkpoint(trained / "exp/best-valid-loss.pt")
    state = {name: value for name, value in state.items() if "average" not in name}
    state["model_config"]["att_rate"] = 1.0
    del state["model"]["output.weight"], state["model"]["output.bias"]
    save_checkpoint(path, state)
    return path
