"""Streamed text keeps its spaces and its characters whole."""

import tokenizers

from pagemoe.chat.text_decoder import TextDecoder
from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer


def test_a_continuation_keeps_the_space_that_sentencepiece_drops_from_the_start_of_a_text():
    tokenizer, decoders = byte_tokenizer(), tokenizers.decoders
    backend = tokenizer.backend_tokenizer
    backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    assert TextDecoder(tokenizer, continues=b"It is").add(b" Paris") == " Paris"
    assert TextDecoder(tokenizer).add(b" Paris") == "Paris"


def test_a_character_is_held_back_until_its_last_byte():
    decoder = TextDecoder(byte_tokenizer())
    assert [decoder.add([byte]) for byte in "a€b".encode()] == ["a", "", "", "€", "b"]
