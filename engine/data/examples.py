"""Turn a chat into one row of tokens, with loss on the replies only."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from pagemoe.chat.dialect import Dialects
from pagemoe.chat.messages import Chat
from pagemoe.chat.template import TemplateRefusal
from pagemoe.chat.transcript import Transcript
from pagemoe.data.encoder import Encoder
from pagemoe.data.notes import DataNotes
from pagemoe.data.token_file import NO_LOSS, pack
from pagemoe.pager.errors import PagemoeError


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray  # packed; ends with the last token that carries loss, so it is empty if none does
    truncated: bool


class ExampleEncoder:
    def __init__(self, tokenizer: Any, encoder: Encoder, notes: DataNotes, *, seq_len: int, now: datetime) -> None:
        self._encoder = encoder
        self._limit = seq_len + 1  # the last token is only predicted
        self._dialects = Dialects(tokenizer, now) if tokenizer.chat_template else None
        self.notes = notes
        self._bos = tokenizer.bos_token_id
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = np.array(sorted(added | set(tokenizer.all_special_ids)))

    def encode(self, chat: Chat) -> Example:
        if self._dialects:
            try:
                transcript = Transcript(self._dialects.choose(chat.tools), chat)
            except TemplateRefusal as error:
                raise PagemoeError(f"{error}; change the record") from None
            # The template decides on a BOS, as it does when the model is prompted.
            example = self._example(transcript.text, transcript.replies(), bos=None)
            self.notes.dropped_reasoning += transcript.dropped_reasoning
            self.notes.corrections |= transcript.corrections
            self.notes.end_tokens = self.notes.end_tokens or self._dialects.end_tokens()
            return example
        if chat.plain is None:
            raise PagemoeError(
                "chat data needs a chat template and the tokenizer has none; "
                "use an instruct model, or records with text or with string prompt and completion"
            )
        text = "".join(chat.plain)
        return self._example(text, [(len(chat.plain[0]), len(text))], bos=self._encoder.bos)

    def _example(self, text: str, replies: Iterable[tuple[int, int]], bos: int | None) -> Example:
        ids, sizes, ends = self._encode_head(text)
        starts = np.concatenate([[0], ends])[:-1]
        seen = int(ends[-1]) if len(ends) else len(text)
        loss = np.zeros(len(ids), bool)
        end = 0
        for start, end in replies:
            loss |= (ends > start) & ((starts < end) | (ends == end))
            if end > seen:
                break
        sizes = np.where(np.isin(ids, self._special), 0, sizes)
        tokens = pack(ids, np.where(loss, sizes, NO_LOSS))[: np.count_nonzero((starts < end) | (ends == end))]
        if end <= seen and not (len(tokens) and loss[len(tokens) - 1] and tokens[-1, 0] in self._special):
            tokens = np.concatenate([tokens, pack([self._encoder.eos], [0])])  # nothing else would teach it to stop
        return self._cut(self._with_one_bos(tokens, bos), complete=end <= seen)

    def _encode_head(self, text: str) -> np.ndarray:
        """Ids, byte sizes and end characters [3, n] of at least as many tokens as fit in a row."""
        parts, chars, count = [np.zeros((3, 0), np.int64)], 0, 0
        for piece in self._encoder.encode([text]):
            parts.append(np.stack([piece.ids, piece.byte_sizes(), piece.ends + chars]))
            chars, count = chars + len(piece.text), count + len(piece.ids)
            if count > self._limit:
                break
        return np.concatenate(parts, axis=1)

    def _with_one_bos(self, tokens: np.ndarray, bos: int | None) -> np.ndarray:
        if bos is not None:
            tokens = np.concatenate([pack([bos], [NO_LOSS]), tokens])
        while len(tokens) > 1 and tokens[0, 0] == tokens[1, 0] == self._bos:
            tokens = tokens[1:]
        return tokens

    def _cut(self, tokens: np.ndarray, *, complete: bool) -> Example:
        row = tokens[: self._limit]
        row[:1, 1] = NO_LOSS  # nothing comes before the first token to predict it
        scored = np.flatnonzero(row[:, 1] != NO_LOSS)
        return Example(row[: scored[-1] + 1 if len(scored) else 0], truncated=len(tokens) > self._limit or not complete)
