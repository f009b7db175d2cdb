"""A layer's (token, expert) assignments, sorted by expert."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels.precision import at_least_fp32
from pagemoe.pager.buffers import round_up
from pagemoe.pager.errors import PagemoeError

DROPPED = -1  # an expert index that asks for no expert
_LARGEST_POWER = 128


def bucket(load: int) -> int:
    """Round a load up to one of a few sizes: powers of two up to 128, then multiples of 128."""
    if load > _LARGEST_POWER:
        return round_up(load, _LARGEST_POWER)
    return load and 1 << (load - 1).bit_length()


class Block(NamedTuple):
    """One expert's work. Assignment `t * top_k + k` is token `t`'s `k`-th choice."""

    assignments: Tensor  # [load]
    tokens: Tensor  # [load + padding]; padding repeats a real token, so it never holds garbage


class Routing:
    def __init__(self, index: Tensor, num_experts: int) -> None:
        self.tokens, self.top_k = index.shape
        self.token_count = self.tokens  # rows of the input, where a subclass has several assignments name one
        self.index, self.device = index, index.device
        flat = self._flat = index.cpu().numpy().reshape(-1).astype(np.int64, copy=False)
        if flat.size and not DROPPED <= flat.min() <= flat.max() < num_experts:
            raise PagemoeError(f"expert indices must be below {num_experts}, but range {flat.min()} to {flat.max()}")
        counts = np.bincount(flat - DROPPED, minlength=num_experts + 1)
        self.dropped = int(counts[0])
        self.loads: list[int] = counts[1:].tolist()
        self.experts = [expert for expert, load in enumerate(self.loads) if load]
        self.starts: list[int] = counts.cumsum().tolist()  # of each expert, among the sorted assignments

    @property
    def is_lone_token(self) -> bool:
        """One token, whose choices are distinct experts."""
        return self.token_count == 1 and len(self.experts) == len(self._flat)

    def choices(self) -> list[int]:
        """The expert of each assignment."""
        return self._flat.tolist()

    def groups(self) -> dict[int, list[int]]:
        """The routed experts by bucket, largest first: long products then cover the loads of the rest."""
        groups: dict[int, list[int]] = {}
        for expert in self.experts:
            groups.setdefault(bucket(self.loads[expert]), []).append(expert)
        return dict(sorted(groups.items(), reverse=True))

    def blocks(self, sizes: dict[int, int]) -> dict[int, Block]:
        """The blocks of the experts in `sizes`, each padded to its size, in one transfer to the device."""
        pieces, order = [], np.argsort(self._flat, kind="stable")
        for expert, size in sizes.items():
            assignments = order[self.starts[expert] : self.starts[expert + 1]]
            tokens = assignments // self.top_k
            pieces += [assignments, tokens if size == len(tokens) else np.resize(tokens, size)]
        if not pieces:
            return {}
        parts = torch.from_numpy(np.concatenate(pieces)).to(self.device).split([len(piece) for piece in pieces])
        return {expert: Block(*parts[2 * i : 2 * i + 2]) for i, expert in enumerate(sizes)}

    def by_expert(self) -> Block:
        """Every assignment in order of expert, and its token. They are sorted on the device, and not padded."""
        assignments = self.index.reshape(-1).argsort(stable=True)
        return Block(assignments, assignments // self.top_k)

    def new_rows(self, width: int, dtype: torch.dtype) -> Tensor:
        """A row for each assignment. Those that no expert will write are zero."""
        make = torch.zeros if self.dropped else torch.empty
        return make((self.tokens * self.top_k, width), dtype=dtype, device=self.device)

    def combine(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Sum each token's rows in top-k order and at least fp32, whatever order they were computed in."""
        wide = at_least_fp32(rows.dtype)
        choices = rows.view(self.tokens, self.top_k, rows.shape[1]).unbind(1)
        total = torch.zeros((self.tokens, rows.shape[1]), dtype=wide, device=self.device)
        if weights is None:
            for choice in choices:
                total += choice
        else:
            for choice, weight in zip(choices, weights.to(wide).unsqueeze(2).unbind(1), strict=True):
                total.addcmul_(choice, weight)
        return total
