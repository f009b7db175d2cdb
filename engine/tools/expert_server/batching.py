"""Computing calls. Those in a batch share each expert's load, but not its products.

Rounding follows the number of rows in a product, so joining them would let one client change another's answer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts.executors import per_expert as grouped
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.routing import Routing
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.pager.layout import Tensors
from pagemoe.remote.wire import BACKWARD, DECODE, FORWARD
from pagemoe.tools.expert_server.calls import Call


def run_batch(calls: Sequence[Call]) -> list[Tensors]:
    """The replies to calls for one layer, each with the bits that it would have had alone."""
    bank = calls[0].bank
    with bank.pager.in_use():
        if len(calls) == 1:
            return [_run_alone(calls[0])]
        works = [_Work(call) for call in calls]
        loads = np.sum([work.routing.loads for work in works], axis=0)
        bank.pager.weights.visit(bank.layer, loads.tolist(), sum(work.routing.tokens for work in works))
        with bank.pages(np.flatnonzero(loads).tolist(), read_ahead=False) as pages:
            for expert, page in pages:
                for work in works:
                    if work.routing.loads[expert]:
                        work.add(expert, page)
        return [work.reply() for work in works]


def _run_alone(call: Call) -> Tensors:
    bank, inputs = call.bank, _inputs(call)
    if call.method == DECODE and bank.token_experts():
        rows = bank.decode(inputs[0].numpy()[0], inputs[1].tolist()[0], call.ahead, _threads())
        return {"rows": torch.from_numpy(rows.copy())}
    if call.method == BACKWARD:
        hidden, index, weights, dy = inputs
        return _reply(call, *bank.backward(hidden, index, weights, dy, train=False))
    bank.guess_next = lambda _: call.ahead
    return _reply(call, bank.forward(*inputs))


def _threads() -> int:
    return cpu_kernels().use_threads(torch.get_num_threads())


def _inputs(call: Call) -> list[Tensor]:
    """The arguments of the bank's method. Without the kernel, decoding is a forward pass with a token per expert."""
    bank = call.bank
    inputs = [call.tensors[name] for name in ("hidden", "index", "weights", "dy") if name in call.tensors]
    if call.method == DECODE and not bank.token_experts():
        hidden, index = inputs
        inputs = [hidden.repeat(index.shape[1], 1), index.T, hidden.new_ones(index.T.shape)]
    return [tensor.to(bank.pager.planner.device) for tensor in inputs]


def _reply(call: Call, first: Tensor, d_weights: Tensor | None = None) -> Tensors:
    first = first.to("cpu", call.tensors["hidden"].dtype)
    if d_weights is None:
        return {"output" if call.method == FORWARD else "rows": first}
    weights = call.tensors["weights"]
    return {"d_hidden": first, "d_weights": d_weights.view(weights.shape).to("cpu", weights.dtype)}


class _Work:
    """One call of a batch, taking its experts as they arrive."""

    def __init__(self, call: Call) -> None:
        self._call, bank = call, call.bank
        hidden, index, *rest = _inputs(call)
        self.routing = Routing(index, bank.count)
        begin: Callable[..., Any] = grouped.begin_backward
        if call.method != BACKWARD:
            begin = _Token if grouped.token_kernel(bank, self.routing) else grouped.begin_forward
        self._pass = begin(bank, self.routing, hidden, *rest)
        self.add = self._pass.add

    def reply(self) -> Tensors:
        result = self._pass.finish()
        return _reply(self._call, *(result if isinstance(result, tuple) else (result,)))


class _Token:
    """A lone token through the kernel. It finds each expert in the slot that the batch has pinned."""

    def __init__(self, bank: ExpertLayer, routing: Routing, hidden: Tensor, weights: Tensor | None = None) -> None:
        self._bank, self._routing, self._weights = bank, routing, weights
        self._x = hidden[0].float().numpy()
        self._rows = routing.new_rows(bank.output_size, torch.float32)

    def add(self, expert: int, page: Tensors) -> None:
        kernel = self._bank.token_experts()
        assert kernel is not None
        row = kernel.run(self._x, [expert], _threads())
        self._rows[self._routing.choices().index(expert)] = torch.from_numpy(row[0])

    def finish(self) -> Tensor:
        return self._rows if self._weights is None else self._routing.combine(self._rows, self._weights)
