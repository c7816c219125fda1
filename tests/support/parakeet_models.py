"""A tiny random Parakeet, saved by transformers in the layout of the real one."""

import tokenizers
import torch
import transformers

from helpers import WORDS


def save_parakeet(folder, bins=80, pieces=40, **settings):
    """Its pieces are in lower case and lack the y, <unk> is first, and the blank is last."""
    bpe = tokenizers.SentencePieceBPETokenizer()
    text = " ".join(WORDS).lower().replace("y", "")
    bpe.train_from_iterator([text], vocab_size=pieces, min_frequency=1, show_progress=False)
    bpe.add_special_tokens(["<pad>"])
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=bpe._tokenizer, pad_token="<pad>", unk_token="<unk>"
    )
    extractor = transformers.ParakeetFeatureExtractor(feature_size=bins)
    processor = transformers.ParakeetProcessor(extractor, tokenizer)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24, "subsampling_conv_channels": 4, "num_mel_bins": bins}
    config = transformers.ParakeetCTCConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        encoder_config=sizes | {"initializer_range": 0.3} | settings,
    )
    torch.manual_seed(0)
    model = transformers.ParakeetForCTC(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.ndim == 1:  # A bias of zero would hide a missing mask.
            tensor.add_(0.1 * torch.randn_like(tensor))
    model.ctc_head.bias.data[tokenizer.unk_token_id] = -20
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
