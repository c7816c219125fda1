"""An LSTM language model, which also holds the weights of icefall's RNN-LM."""

import torch
from torch import Tensor, nn

from nunatak.models.lm.base import LmState, NeuralLm
from nunatak.models.lm.config import LmConfig
from nunatak.runtime.precision import without_autocast
from nunatak.text.tokenizer import Tokenizer


class LstmLm(NeuralLm):
    """Its state is the outputs and the cells, each (rows, layers, hidden_dim)."""

    def __init__(self, config: LmConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        # One module a layer: cuDNN's own dropout has a random state that no checkpoint can hold.
        self.layers = nn.ModuleList(
            nn.LSTM(dim, config.hidden_dim, batch_first=True)
            for dim in [config.input_dim, *[config.hidden_dim] * (config.num_layers - 1)]
        )

    def start_state(self, rows: int, max_tokens: int) -> LmState:
        shape = rows, self.config.num_layers, self.config.hidden_dim
        return self.output_bias.new_zeros(shape), self.output_bias.new_zeros(shape)

    def _read(self, inputs: Tensor) -> Tensor:
        with without_autocast(inputs.device):  # Rounding adds up along a recurrence.
            for number, layer in enumerate(self.layers):
                inputs, _ = layer(self.dropout(inputs) if number else inputs)
        return inputs

    def _read_one(self, inputs: Tensor, state: LmState) -> tuple[Tensor, LmState]:
        outputs, cells = state
        for number, layer in enumerate(self.layers):
            # On a CPU, the module would repack its weights in every call.
            before = outputs[:, number], cells[:, number]
            inputs, cell = torch.lstm_cell(inputs, before, *layer.parameters())
            outputs[:, number], cells[:, number] = inputs, cell
        return inputs, state
