"""A reply's tokens to text, one at a time."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase


class TextDecoder:
    """Text is held back while it ends in the middle of a character."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, continues: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._shown = 0  # of `_ids`: the last piece shown is decoded again, for its spacing
        if continues and continues[-1] not in tokenizer.all_special_ids:
            # SentencePiece drops the space that begins a text, so the reply is decoded as if it followed a word.
            self.add(tokenizer.encode("a", add_special_tokens=False), final=True)

    def add(self, tokens: Sequence[int], *, final: bool = False) -> str:
        self._ids += tokens
        before, after = (
            self._tokenizer.decode(self._ids[:stop], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for stop in (self._shown, None)
        )
        if len(after) <= len(before) or (after.endswith("\ufffd") and not final):
            return ""
        del self._ids[: self._shown]
        self._shown = len(self._ids)
        return after[len(before) :]
