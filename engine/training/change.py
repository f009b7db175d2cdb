"""What an optimiser's rule is given: one tensor's step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pagemoe.kernels.rounding import Operand
from pagemoe.pager.spill_file import copy_rows


@dataclass(frozen=True)
class Change:
    """Master weights hold nothing before step 1, and neither do `fresh` moments."""

    weight: Operand
    grad: Operand
    state: dict[str, Operand]
    step: int
    fresh: bool = False


Update = Callable[[Sequence[Change], Any], None]  # of tensors that are alike, with their parameter group


def one_by_one(update: Callable[[Operand, Operand, dict[str, Operand], int, Any], None]) -> Update:
    def run(changes: Sequence[Change], group: Any) -> None:
        for change in changes:
            for moment in change.state.values() if change.fresh else ():
                assert isinstance(moment.rows, Tensor)
                moment.rows.zero_()
            if change.step == 1 and change.weight.mirror is not None:
                copy_rows(change.weight.rows, change.weight.mirror)
            update(change.weight, change.grad, change.state, change.step, group)

    return run
