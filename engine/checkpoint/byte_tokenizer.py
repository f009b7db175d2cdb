"""The tokenizer of created models: token `b` is byte `b`, and one more token ends a text."""

from typing import Any

import tokenizers
import transformers

END_OF_TEXT, END_ID = "<|endoftext|>", 256


def byte_tokenizer() -> Any:
    """Ids past the end token, which a large random model may well emit, decode to nothing."""
    tokens = {character: byte for byte, character in enumerate(_byte_characters())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(tokens, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT, clean_up_tokenization_spaces=False
    )


def _byte_characters() -> list[str]:
    """Byte-level BPE spells a byte as itself where that is visible, and from U+0100 on otherwise."""
    visible = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(range(256, 512))
    return [chr(byte) if chr(byte) in visible else chr(next(stand_ins)) for byte in range(256)]
