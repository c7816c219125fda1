"""How closely today's code must match a recording, which may come from another CPU."""

import pytest

SAME_OUTPUT = 1e-5
# Training goes on within rounding only, since sums may be taken in another order.
SAME_STEP = 1e-4
SAME_TRAINED_OUTPUT = 2e-3
# A gradient jumps at the kink of a ReLU or an L1 loss. On another kind of CPU, the release's own
# code gives text-to-speech gradient norms that are 1.2 % from the recorded ones.
SAME_GRADIENT_NORM = 0.05


def assert_same_steps(found, wanted):
    assert [record["step"] for record in found] == [record["step"] for record in wanted]
    for record, figures in zip(found, wanted, strict=True):
        for key, value in figures.items():
            tolerance = SAME_GRADIENT_NORM if key == "grad_norm" else SAME_STEP
            assert record.get(key) == pytest.approx(value, rel=tolerance), (record["step"], key)
