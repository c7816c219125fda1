"""The contract of the neural LMs."""

import pytest
import torch

from nunatak.models.lm.config import LmConfig
from nunatak.tasks.lm.task import LmTask
from nunatak.text.tokenizer.characters import CharTokenizer

SENTENCES = [[3, 4, 5, 6, 7, 3], [], [5], [7, 7, 4]]


@pytest.fixture(params=["rnn", "transformer"])
def lm(request):
    torch.manual_seed(0)
    config = LmConfig(lm_type=request.param, hidden_dim=16, num_layers=2)
    model = LmTask(config, CharTokenizer.train(["abc de"])).model.eval().requires_grad_(False)
    model.embedding.weight *= 10  # so that the context matters
    return model


def alone(lm, sentence):
    return lm(torch.tensor([sentence], dtype=torch.long), torch.tensor([len(sentence)])).item()


def test_a_sentence_scores_the_same_in_any_batch_and_under_any_padding(lm):
    tokens = torch.tensor([[*each, *[-1] * (9 - len(each))] for each in SENTENCES])
    scores = lm(tokens, torch.tensor(list(map(len, SENTENCES))))
    assert scores.tolist() == pytest.approx([alone(lm, each) for each in SENTENCES], abs=1e-4)


def test_steps_from_a_table_of_states_at_mixed_lengths_add_up_to_the_sentence_score(lm):
    paths = [[lm.sos_id, *each, lm.eos_id] for each in SENTENCES]
    table, totals = lm.start_state(len(paths), max_tokens=6), [0.0] * len(paths)
    for time in range(7):  # Sentence i starts at time i.
        rows = [i for i in (3, 0, 2, 1) if 0 <= time - i < len(paths[i]) - 1]
        tokens = torch.tensor([paths[i][time - i] for i in rows])
        log_probs, state = lm.step(tokens, tuple(part[rows] for part in table))
        for stored, part in zip(table, state, strict=True):
            stored[rows] = part
        for row, i in enumerate(rows):
            totals[i] += log_probs[row, paths[i][time - i + 1]].item()
    assert totals == pytest.approx([alone(lm, each) for each in SENTENCES], abs=1e-4)
