"""Running the fused steps of several sequences side by side, so that they meet at each layer's experts."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pagemoe.experts.layer import ExpertLayer


class Token(NamedTuple):
    x: np.ndarray  # the experts' input
    experts: list[int]
    guess: list[int]  # of the next layer's


# It pauses at each layer for its token's row from each expert, and returns the logits.
Step = Generator[tuple[ExpertLayer, Token], np.ndarray, Tensor]


def in_lockstep(steps: list[Step], threads: int) -> list[Tensor]:
    answers: Any = [None] * len(steps)
    logits: list[Tensor] = []
    while True:
        tokens = []
        for step, rows in zip(steps, answers, strict=True):
            try:
                bank, token = step.send(rows)
                tokens.append(token)
            except StopIteration as end:
                logits.append(end.value)
        if logits:
            return logits
        answers = bank.decode_many(tokens, threads) if len(tokens) > 1 else [bank.decode(*token, threads)]
