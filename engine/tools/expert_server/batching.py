"""Computing calls. Those in a batch share each expert's load, but not its products.

Rounding follows the number of rows in a product, so joining them would let one client change another's answer.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts.driver import Arrival, Executor, drive
from pagemoe.experts.executors.token import Token, TokenExecutor
from pagemoe.experts.layer import Gradients
from pagemoe.experts.routing import Routing
from pagemoe.experts.step import StepContext
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.pager.layout import Tensors
from pagemoe.remote.wire import BACKWARD, DECODE, FORWARD
from pagemoe.tools.expert_server.calls import Call


def run_batch(calls: Sequence[Call]) -> list[Tensors]:
    """The replies to calls for one layer, each with the bits that it would have had alone."""
    layer, step = calls[0].layer, StepContext()
    with layer.computing(calls[0].tensors["hidden"]):
        batch = _Batch(calls)
        if len(calls) > 1:
            layer.cache.weights.visit(layer.index, batch.loads.tolist(), sum(each.tokens for each in batch.routings))
            return drive(layer.cache, layer.index, batch)
        backward, hint = calls[0].method == BACKWARD, calls[0].ahead
        ahead = layer.wanted_before() if backward else layer.announce(step, batch.routings[0], lambda _: hint)
        return [_reply(calls[0], drive(layer.cache, layer.index, batch.executors[0], ahead=ahead))]


class _Batch:
    """An executor that hands each expert to the executors of all the calls that chose it."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, inputs = calls, [_inputs(call) for call in calls]
        self.routings = [Routing(given[1], calls[0].layer.count) for given in inputs]
        self.executors = list(map(_executor, calls, self.routings, inputs))
        self.loads = np.sum([routing.loads for routing in self.routings], axis=0)
        self.experts: Sequence[int] = np.flatnonzero(self.loads).tolist()

    def divide(self, experts: list[int], slots: int) -> list[list[int]]:
        return [[expert] for expert in experts]

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        for routing, executor in zip(self.routings, self.executors, strict=True):
            if routing.loads[wave[0].expert]:
                executor.add_wave(wave)

    def finish(self) -> list[Tensors]:
        return [_reply(call, executor.finish()) for call, executor in zip(self._calls, self.executors, strict=True)]


def _executor(call: Call, routing: Routing, inputs: list[Tensor]) -> Executor[Any]:
    layer, (hidden, _, *rest) = call.layer, inputs
    if call.method == DECODE and (kernel := layer.token_kernel()):
        threads = cpu_kernels().use_threads(torch.get_num_threads())
        return TokenExecutor(kernel, [Token(hidden.numpy()[0], routing.choices())], threads)
    return (layer.backward_executor if call.method == BACKWARD else layer.forward_executor)(routing, hidden, *rest)


def _inputs(call: Call) -> list[Tensor]:
    """The arguments of an executor. Without the kernel, decoding is a forward pass with a token per expert."""
    layer = call.layer
    inputs = [call.tensors[name] for name in ("hidden", "index", "weights", "dy") if name in call.tensors]
    if call.method == DECODE and not layer.token_kernel():
        hidden, index = inputs
        inputs = [hidden.repeat(index.shape[1], 1), index.T, hidden.new_ones(index.T.shape)]
    return [tensor.to(layer.cache.planner.device) for tensor in inputs]


def _reply(call: Call, result: Gradients | Tensor | np.ndarray) -> Tensors:
    hidden = call.tensors["hidden"]
    if isinstance(result, np.ndarray):
        return {"rows": torch.from_numpy(result[0])}
    if isinstance(result, Tensor):
        return {"output" if call.method == FORWARD else "rows": result.to("cpu", hidden.dtype)}
    weights = call.tensors["weights"]
    d_weights = result[1].view(weights.shape).to("cpu", weights.dtype)
    return {"d_hidden": result[0].to("cpu", hidden.dtype), "d_weights": d_weights}
