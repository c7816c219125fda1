"""Small ASR models built straight from their options, with no recipe and no corpus."""

from nunatak.audio.fbank import FeatureConfig
from nunatak.config import from_values
from nunatak.models.config import PLAIN_MODELS, HeadsConfig
from nunatak.models.encoders.registry import encoder_class
from nunatak.tasks.asr.task import AsrTask
from nunatak.tasks.loading import load_task


def make_asr_task(tokenizers, bins=80, loss=None, **options):
    """`options` are those of train.py's encoders and heads, and each part takes its own."""
    heads = from_values(HeadsConfig, options)
    usual = heads.model if heads.model in PLAIN_MODELS else "conformer"
    kind = encoder_class(options.get("encoder") or usual)
    encoder = kind(from_values(kind.Config, options), bins)
    return AsrTask(encoder, tokenizers, FeatureConfig(num_mel_bins=bins), heads, loss)


def load_asr_task(state, path):
    return load_task(state, path, AsrTask)


ZIPFORMER = {
    "encoder": "zipformer",
    "downsampling_factor": (1, 4, 2),
    "num_encoder_layers": (1, 2, 1),
    "encoder_dim": (8, 16, 12),
    "encoder_unmasked_dim": (8,),
    "feedforward_dim": (16,),
    "num_heads": (2,),
    "query_head_dim": (4,),
    "value_head_dim": (3,),
    "pos_dim": 8,
    "cnn_module_kernel": (7, 5, 3),
    "subsampling_channels": 4,
    "attention_decoder_dim": 8,
    "attention_decoder_attention_dim": 12,
    "attention_decoder_num_heads": 2,
    "attention_decoder_feedforward_dim": 16,
    "num_decoder_layers": 1,
}
CAUSAL_ZIPFORMER = ZIPFORMER | {"causal": True, "chunk_size": (8,), "left_context_frames": (16,)}
FASTCONFORMER = {"encoder": "fastconformer"}
TRANSDUCER = {"use_transducer": True, "decoder_dim": 8, "joiner_dim": 12}
LIVE = CAUSAL_ZIPFORMER | TRANSDUCER | {"use_ctc": True, "cr_ctc": True, "join_seconds": 2}
LIVE |= {"rnnt_type": "modified"}


def case_name(options):
    """A short id for a test's parameter, which is a dict of options."""
    return "-".join(str(v) for k, v in options.items() if k == "encoder" or k not in ZIPFORMER)
