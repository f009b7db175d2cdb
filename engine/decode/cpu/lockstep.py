"""Running the fused steps of several sequences side by side, so that they meet at each layer's experts."""

from collections.abc import Generator
from typing import Any

import numpy as np
from torch import Tensor

from pagemoe.experts.executors.token import Token
from pagemoe.experts.layer import TokenDispatcher
from pagemoe.experts.step import StepContext

# It pauses at each layer for its token's row from each expert, and returns the logits.
TokenPass = Generator[tuple[TokenDispatcher, Token], np.ndarray, Tensor]


def in_lockstep(context: StepContext, steps: list[TokenPass], threads: int) -> list[Tensor]:
    answers: Any = [None] * len(steps)
    logits: list[Tensor] = []
    while True:
        tokens = []
        for step, rows in zip(steps, answers, strict=True):
            try:
                layer, token = step.send(rows)
                tokens.append(token)
            except StopIteration as end:
                logits.append(end.value)
        if logits:
            return logits
        answers = layer.decode(context, tokens, threads)
