"""Small SentencePiece models whose pieces hold parts of characters."""

import io

import sentencepiece

from nunatak.text.tokenizer.byte_pieces import bbpe_text

COMMON = ["今天天气很好", "播放 GOOD NIGHT 这首歌", "今天播放 GO", "CAF GO", "太大太多"]
RARE = ["今天很冷", "冷冻 CAFÉ 天气", "很凉"]  # No piece holds 冷, 冻, 凉 or É whole.
FILES = {"byte-level": "bbpe.model", "fallback": "bpe.model"}


def train(kind):
    """A SentencePiece model as icefall's recipes train it."""
    model, is_fallback = io.BytesIO(), kind == "fallback"
    texts = COMMON * 20 if is_fallback else map(bbpe_text, [*COMMON * 20, "冷冻凉É"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=300 if is_fallback else 70,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=is_fallback,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()
