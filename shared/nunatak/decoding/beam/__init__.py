"""The beam searches' inner loops, compiled by numba. Greedy search must not import them."""

from nunatak.errors import UserError

MAX_BEAM_SIZE = 1024
FLOOR = -1e4  # nats. It replaces -inf and NaN, so that every utterance keeps a path.


def check_nbest(nbest: int, beam_size: int) -> None:
    if nbest > beam_size:
        raise UserError(f"--nbest {nbest} is more than --beam-size {beam_size}. Raise that.")
