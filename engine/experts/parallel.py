"""What the engine asks of the processes that share a model, with the answers of a process that works alone.

`Ranks` and `SharedTrunk`, in `distributed`, give the answers for several. There, a method marked *collective* must be
called by every rank, in the same order.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from pagemoe.experts.layer import ExpertLayer
from pagemoe.pager.spill_file import Rows

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from pagemoe.experts.pager import ExpertPager

PADDED = -2  # an expert index that marks padding. Only an expert-parallel layer tells it from a dropped assignment
PARALLEL_ATTRIBUTE = "_pagemoe_parallel"
Result = TypeVar("Result")


class TrunkShare:
    """This process's part in training the trunk."""

    def keeps(self, parameter: Tensor) -> bool:
        """Whether it keeps this gradient until the step."""
        return True

    def steps(self, parameter: Tensor) -> bool:
        """Whether it holds the optimiser state."""
        return True

    def owns(self, parameter: Tensor) -> bool:
        """Whether it is the one that counts the gradient in the norm, and saves the state."""
        return True

    def attach(self, gradient_of: Callable[[Tensor], Rows | None]) -> None:
        """Learn where the gradients are."""

    def reduce(self) -> None:
        """Collective: make each gradient its mean over the ranks. Doing so twice changes nothing."""

    def step(self, update: Callable[[], None]) -> None:
        """Collective: run `update`, which steps this process's parameters, then fetch the others."""
        update()


class ParallelContext:
    """Gradients are means over the ranks, as under torch's `DistributedDataParallel`."""

    rank = data_rank = 0  # lanes hold the same rows, and so have the same `data_rank`
    size = data_size = expert_parallel = 1
    neighbours = 1  # ranks on this machine

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's rows of a global batch."""
        return dict(batch)

    def owned(self, layer: ExpertLayer) -> range:
        """The experts that this rank alone counts in the norm and saves."""
        return layer.held

    def place(self, pager: "ExpertPager") -> None:
        """Leave a pager with this rank's experts."""

    def adopt(self, model: nn.Module) -> None:
        """Take on a model whose pagers have been placed."""

    def share_trunk(self, parameters: list[Tensor]) -> TrunkShare:
        """Collective."""
        return TrunkShare()

    def reduce_experts(self, pager: "ExpertPager") -> None:
        """Collective: as `TrunkShare.reduce`, for gradient pages."""

    def check_unreplicated(self, pager: "ExpertPager") -> None:
        """Raise unless each expert's gradient is whole on one rank when its backward ends."""

    def lead(self, model: "PreTrainedModel", work: Callable[[], Result]) -> Result | None:
        """Collective: rank 0 runs `work`, which calls `model`. The others lend it their experts, and get None."""
        return work()

    def gather(self, value: Any) -> list[Any]:
        """Collective: each rank's value, which must be one that JSON can hold."""
        return [value]

    def total(self, values: Sequence[Any]) -> list[Any]:
        """Collective: the sum of each number over the ranks."""
        return [sum(column) for column in zip(*self.gather(list(values)), strict=True)]

    def pooled(self, values: Tensor) -> Tensor:
        """Collective: the sum over the ranks, for a term of the loss that all of them then compute alike."""
        return values

    def by_data_rank(self, values: Tensor) -> Tensor:
        """Collective: `[data_size, ...]`, the values of the ranks that hold each part of the batch."""
        return values[None]

    def agree(self, values: Mapping[str, Any]) -> None:
        """Collective: raise unless every rank has these values."""

    def meet_in(self, folder: Path) -> str:
        """Collective: check that all ranks see one folder, and return an ending for this rank's file names."""
        return ""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Collective: if the block is refused on one rank, it is on all. It must hold no other collective."""
        yield


ALONE = ParallelContext()
