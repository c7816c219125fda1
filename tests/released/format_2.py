"""The runs in the archive of format 2, and what is measured on them with either code.

Only scripts and documented names are used, so this file serves the release and today's code alike.
Paths are relative to the unpacked archive, which must be the current folder.
"""

import os
from pathlib import Path
from unittest import mock

import nunatak
from released.measures import CLIP, OWN_MODEL, recipe_of, work_of
from released.scripts import run_script

ZIPFORMER = (
    "--encoder zipformer --downsampling-factor 1,2 --num-encoder-layers 1 --encoder-dim 8 "
    "--encoder-unmasked-dim 4 --num-heads 1 --query-head-dim 4 --value-head-dim 2 --pos-head-dim 2 "
    "--regularizer-steps 4"
)
TRANSDUCER = "--use-transducer true --decoder-dim 4 --joiner-dim 4"
BEAM = "ctc-beam-search"
# The flags of each run, and the decoding methods whose results are recorded.
RUNS = {
    "conformer": ("--config asr.yaml --att-rate 0.3", [BEAM, "attention-decoder"]),
    # A shared config brings Muon, and the learning rate of its overlay.
    "muon": ("--config on-tiny.yaml --model sc_ctc", [BEAM]),
    "zipformer": (
        f"--config asr.yaml {ZIPFORMER} --optimizer scaled-adam --schedule eden --causal true",
        [BEAM],
    ),
    "transducer": (
        f"--config asr.yaml {TRANSDUCER} --use-ctc false",
        ["greedy_search", "modified_beam_search"],
    ),
    "hybrid": (f"--config on-tiny.yaml {TRANSDUCER} --use-ctc true", [BEAM, "greedy_search"]),
    "own_model": (f"--config asr.yaml --model {OWN_MODEL} --attention-dim 2", [BEAM]),
    "whisper": ("--config asr.yaml --init-from whisper", [BEAM]),
    "wav2vec2": ("--config asr.yaml --init-from huggingface", [BEAM]),
    "tts": ("--config tts.yaml", []),
}
# What run.sh was given after `--` for asr/exp, and train.py by hand for tts/exp.
REMEMBERED_FLAGS = ["--max-steps", "2", "--dropout", "0.2"]


def train(root, name, exp):
    """Run the train.py of the checkout `root`, with the flags of the run `name`."""
    place = ["--work-dir", work_of(name), "--exp-dir", exp]
    return run_script(recipe_of(root, name) / "train.py", *place, *RUNS[name][0].split())


def transcripts(name, checkpoint):
    """By method, the n-best list for one clip and the times of the best hypothesis's words."""
    found = {}
    for method in RUNS[name][1]:
        nbest = {} if method == "greedy_search" else {"nbest": 3}
        with (
            mock.patch.dict(os.environ, NUNATAK_TRUST_MODEL=OWN_MODEL),
            nunatak.Recognizer(Path(checkpoint), method=method, **nbest) as recognizer,
        ):
            transcript = recognizer.transcribe(CLIP)
        words = [[word.text, word.start, word.end] for word in transcript.words]
        found[method] = {"text": transcript.text, "nbest": list(transcript.nbest), "words": words}
    return found
