"""Tiny random models of the wav2vec 2.0 family, saved by transformers."""

import torch
import transformers


def save_encoder(folder, kind="Wav2Vec2", head="Model", seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "conv_dim": (4,) * 7, "num_conv_pos_embeddings": 8}
    sizes |= {"num_conv_pos_embedding_groups": 2, "initializer_range": 0.3}
    config = getattr(transformers, f"{kind}Config")(**sizes, **settings)
    model = getattr(transformers, f"{kind}{head}")(config).eval()
    for name, tensor in model.state_dict().items():
        if "batch_norm" in name and tensor.ndim:
            tensor.uniform_(0.5, 2)
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return model
