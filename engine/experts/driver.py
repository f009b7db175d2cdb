"""Feeding the grouped kernels: a layer's experts in waves, each computing while the next one loads."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from torch import Tensor

from pagemoe.experts.routing import Routing
from pagemoe.pager.layout import Tensors

if TYPE_CHECKING:
    from pagemoe.experts.executors import tiled
    from pagemoe.experts.layer import ExpertLayer

# A wave's rows for each token. Their scratch is within what `Trunk.working_bytes` allows for one expert's products.
_ROWS_PER_TOKEN = 2


def forward(bank: "ExpertLayer", routing: Routing, work: "tiled.Forward") -> Tensor:
    with _weights(bank, _divide(bank, routing, train=False)) as waves:
        for wave in waves:
            work.add_wave([(expert, page, None) for expert, page in wave.items()])
    return work.finish()


def backward(bank: "ExpertLayer", routing: Routing, work: "tiled.Backward", train: bool) -> tuple[Tensor, Tensor]:
    groups, gradients = _divide(bank, routing, train=train), bank.pager.gradients
    trained = [bank.keys([e for e in group if train and (bank.chosen is None or e in bank.chosen)]) for group in groups]
    with _weights(bank, groups) as waves, gradients.collect_groups(trained) as (targets, finish):
        for wave, pages in zip(waves, targets, strict=True):
            own = {page.key[1]: page for page in pages}
            if (squares := work.add_wave([(e, page, own.get(e)) for e, page in wave.items()])) is not None:
                # Whoever steps an expert now reads its norm, and one wait serves the wave.
                each = (squares.cpu() if gradients.consumer else squares).unbind()
                for expert, page in own.items():
                    finish(page, wave[expert], each[expert])
    return work.finish()


def _divide(bank: "ExpertLayer", routing: Routing, *, train: bool) -> list[list[int]]:
    """Resident experts come first. A wave takes at most half of any pool that cannot hold the layer."""
    pager, count = bank.pager, len(routing.experts)
    pools = [pager.weights, *[pager.adapters] * bool(bank.maths.lora_scale), *[pager.gradients.pool] * train]
    most = min(count if len(pool.slots) >= count else max(1, len(pool.slots) // 2) for pool in pools)
    groups: list[list[int]] = []
    room = 0
    for expert in bank.resident_first(routing.experts):
        if routing.loads[expert] > room or len(groups[-1]) == most:
            groups.append([])
            room = _ROWS_PER_TOKEN * routing.token_count
        groups[-1].append(expert)
        room -= routing.loads[expert]
    return groups


@contextmanager
def _weights(bank: "ExpertLayer", groups: Sequence[Sequence[int]]) -> Iterator[Iterator[dict[int, Tensors]]]:
    """Each wave's weights and adapters, by expert."""
    pools = [bank.pager.weights, *[bank.pager.adapters] * bool(bank.maths.lora_scale)]
    with ExitStack() as stack:
        streams = [stack.enter_context(pool.groups([bank.keys(group) for group in groups])) for pool in pools]
        bank.read_ahead()
        yield (
            {pages[0].key[1]: pages[0].tensors | pages[-1].tensors for pages in zip(*wave, strict=True)}
            for wave in zip(*streams, strict=True)
        )
    bank.read_ahead()
