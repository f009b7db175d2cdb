"""One layer's experts on this machine, and the seam behind which they may run somewhere else."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts import train_prefetch
from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.driver import Executor, drive
from pagemoe.experts.executors import per_expert, pulled, rectangle, staged
from pagemoe.experts.executors.tiled_check import uses_tiles
from pagemoe.experts.executors.token import LoneToken, Token, TokenExecutor, TokenKernel
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.routing import DROPPED, Routing
from pagemoe.experts.step import StepContext
from pagemoe.kernels.matrix import LEAST_WEIGHTS
from pagemoe.memory.plan import WINDOW
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import Key, PageLayout, Tensors
from pagemoe.torch_internals import in_backward, no_function_modes

Gradients = tuple[Tensor, Tensor]  # of the input and of the routing weights
Predictor = Callable[[Routing], list[int]]  # the next layer's likely experts
_WORTH_TRIMMING = 1 << 17  # bytes of input
_DENSE_SHARE = 0.75  # when a layer uses this share of its experts, the next is read whole
_FEW_TOKENS = 32  # unless the pass is this short: it then waits for the disk, and every needless read counts


class Dispatcher(Protocol):
    """What autograd calls: an `ExpertLayer`, or a wrapper that sends the tokens to other processes."""

    def forward(self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor: ...

    def backward(
        self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> Gradients:
        """With `train`, the experts' own gradients go to their pages."""


@runtime_checkable
class TokenDispatcher(Protocol):
    def decode(self, step: StepContext, tokens: Sequence[Token], threads: int) -> np.ndarray:
        """`[tokens, top_k, width]`, for a decoder that holds the cache, and routes and weights for itself."""


class ExpertLayer:
    def __init__(
        self, cache: ExpertCache, index: int, maths: ExpertMaths, dispatch: str, previous: "ExpertLayer | None"
    ) -> None:
        self.cache, self.index, self.maths, self.is_reference = cache, index, maths, dispatch == "rectangle"
        self.count = cache.weights.layers[index].count
        self.input_size = maths.shape(self.layout.specs, maths.projections[0])[1]
        self.output_size = maths.shape(self.layout.specs, maths.last)[0]
        self._repays_compiling = math.prod(maths.shape(self.layout.specs, maths.last)) >= LEAST_WEIGHTS
        self.previous = previous
        self.next: ExpertLayer | None = None
        if previous is not None:
            previous.next = self
        self.predictor: Predictor | None = None
        self.uses = [0] * self.count  # tokens routed to each expert so far
        self.last_routed: list[int] = []
        self.version = 0  # rises whenever weights change
        self.dtype = torch.float32  # the model's, which says whether kernels may round activations
        self._token_kernel: TokenKernel | None = None
        self._staged: staged.StagedKernel | None = None

    @property
    def held(self) -> range:
        return self.cache.held[self.index]

    @property
    def layout(self) -> PageLayout:
        return self.cache.weights.layers[self.index].layout

    def keys(self, experts: Sequence[int]) -> list[Key]:
        return [(self.index, expert) for expert in experts]

    def forward(self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        with self.computing(hidden):
            routing = Routing(index, self.count)
            ahead = self.announce(step, routing, self.predictor)
            return self.run_forward(step, routing, hidden, weights, ahead).to(hidden.dtype)

    def backward(
        self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> Gradients:
        with self.computing(hidden):
            d_hidden, d_weights = self.run_backward(step, Routing(index, self.count), hidden, weights, dy, train)
            return d_hidden.to(hidden.dtype), d_weights.view(weights.shape).to(weights.dtype)

    def decode(self, step: StepContext, tokens: Sequence[Token], threads: int) -> np.ndarray:
        return self.run_tokens(tokens, threads, self.announce_tokens(step, tokens))

    # The parts of those three, for wrappers and for decoders. `announce` returns the pages to read ahead.

    @contextmanager
    def computing(self, hidden: Tensor) -> Iterator[None]:
        with self.cache.in_use(), no_function_modes(), torch.autocast(hidden.device.type, enabled=False):
            if hidden.is_cpu and hidden.nbytes >= _WORTH_TRIMMING:
                self.cache.planner.keep_to_plan()
            yield

    def announce(self, step: StepContext, routing: Routing, predictor: Predictor | None) -> list[Key]:
        """Count a routing toward eviction and statistics, unless it is being recomputed."""
        if in_backward():
            return []
        tokens = routing.token_count
        self._record(step, routing.choices() if tokens == 1 else routing.experts, routing.loads, tokens)
        if self.next is None or not self.cache.prefetch or self.cache.all_loaded:
            return []
        dense = len(routing.experts) >= _DENSE_SHARE * len(self.held)
        guess = predictor(routing) if predictor and (not dense or tokens <= _FEW_TOKENS) else []
        if dense and not guess:
            guess = sorted(self.next.held, key=self.next.uses.__getitem__, reverse=True)
        return self.next.keys(guess)

    def announce_choices(self, step: StepContext, choices: list[int], tokens: int, guess: list[int]) -> list[Key]:
        loads = [0] * self.count
        for expert in choices:
            loads[expert] += 1
        self._record(step, choices, loads, tokens)
        return self.next.keys(list(dict.fromkeys(guess))) if self.next else []

    def announce_tokens(self, step: StepContext, tokens: Sequence[Token]) -> list[Key]:
        best_first = [expert for rank in zip(*(token.guess for token in tokens), strict=True) for expert in rank]
        return self.announce_choices(step, [e for token in tokens for e in token.experts], len(tokens), best_first)

    def run_forward(
        self, step: StepContext, routing: Routing, hidden: Tensor, weights: Tensor, ahead: Sequence[Key]
    ) -> Tensor:
        with train_prefetch.going_forward(self.cache, step, self.index, ahead):
            return drive(self.cache, self.index, self.forward_executor(routing, hidden, weights), ahead=ahead)

    def run_backward(
        self, step: StepContext, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> Gradients:
        ahead, executor = self.wanted_before(), self.backward_executor(routing, hidden, weights, dy.contiguous())
        with train_prefetch.going_backward(self.cache, step, self.index, ahead, train=train):
            return drive(self.cache, self.index, executor, ahead=ahead, train=train)

    def run_tokens(self, tokens: Sequence[Token], threads: int, ahead: Sequence[Key]) -> np.ndarray:
        assert self._token_kernel is not None
        return drive(self.cache, self.index, TokenExecutor(self._token_kernel, tokens, threads), ahead=ahead)

    # For a compiled loop, which runs published experts by itself and tells of it afterwards.

    def addresses(self) -> list[np.ndarray]:
        """Of each expert's published weights, and then of any adapters."""
        return [pool.addresses(self.index) for pool in self.cache.inputs_of(self.index)]

    def publish(self, tokens: Sequence[Token]) -> None:
        """After a miss. Any expert that a pool holds for good is published now, to spare it a miss of its own."""
        used = self.held if self.cache.holds_everything else [e for token in tokens for e in token.experts]
        for pool in self.cache.inputs_of(self.index):
            pool.publish(self.index, used)

    def note_hits(self, step: StepContext, choices: np.ndarray) -> None:
        """`choices` is `[tokens, top_k]`."""
        self.announce_choices(step, choices.ravel().tolist(), len(choices), [])
        for pool in self.cache.inputs_of(self.index):
            pool.counters.hits += len(self.last_routed)

    def wanted_before(self) -> list[Key]:
        """The pages that a backward pass will want after this layer's."""
        return self.previous.keys(self.previous.last_routed) if self.previous else []

    # The choice of executor must not depend on what is resident.

    def forward_executor(self, routing: Routing, hidden: Tensor, weights: Tensor) -> Executor[Tensor]:
        if self.is_reference:
            return rectangle.Forward(self.maths, routing, hidden, weights, self.output_size)
        if routing.is_lone_token and self._repays_compiling and (kernel := self.token_kernel()):
            return LoneToken(kernel, routing, hidden, weights)
        if hidden.is_cpu and (stages := self._staged_kernel(hidden.dtype)).serves(routing):
            return staged.Forward(stages, routing, hidden, weights)
        if uses_tiles(self.maths, self._specs(), routing, hidden):
            from pagemoe.experts.executors import tiled  # it imports Triton

            return tiled.Forward(self.maths, routing, hidden, weights, self.output_size)
        return per_expert.Forward(self.maths, routing, hidden, weights, self.output_size)

    def backward_executor(self, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor) -> Executor[Gradients]:
        if self.is_reference:
            return rectangle.Backward(self.maths, routing, hidden, weights, dy)
        if hidden.is_cpu and pulled.serves(stages := self._staged_kernel(hidden.dtype), routing):
            return pulled.Backward(stages, self.maths, routing, hidden, weights, dy)
        if uses_tiles(self.maths, self._specs(), routing, hidden):
            from pagemoe.experts.executors import tiled

            return tiled.Backward(self.maths, routing, hidden, weights, dy)
        return per_expert.Backward(self.maths, routing, hidden, weights, dy)

    def token_kernel(self) -> TokenKernel | None:
        """The CPU kernel for single tokens, if these experts suit it."""
        if self.cache.planner.device.type != "cpu" or self.is_reference:
            return None
        known = self._token_kernel
        layouts = [pool.layers[self.index].layout for pool in self.cache.inputs_of(self.index)]
        if known is None or known.layouts != layouts or known.dtype != self.dtype:
            self._token_kernel = known = TokenKernel(self.maths, layouts, self.dtype)
        return known if known.usable else None

    @contextmanager
    def every_page(self) -> Iterator[Iterator[Tensors]]:
        """Each expert's weights and adapters in order, for copying them out."""
        keys, pools = self.keys(range(self.count)), self.cache.inputs_of(self.index)
        with ExitStack() as stack:
            streams = [stack.enter_context(pool.stream(keys, window=WINDOW)) for pool in pools]
            yield (pages[0].tensors | pages[-1].tensors for pages in zip(*streams, strict=True))

    def _staged_kernel(self, dtype: torch.dtype) -> staged.StagedKernel:
        layouts = [pool.layers[self.index].layout for pool in self.cache.inputs_of(self.index)]
        if self._staged is None or (self._staged.layouts, self._staged.dtype) != (layouts, dtype):
            self._staged = staged.StagedKernel(self.maths, layouts, dtype)
        return self._staged

    def _specs(self) -> dict[str, Spec]:
        pools = self.cache.inputs_of(self.index)
        return {name: spec for pool in pools for name, spec in pool.layers[self.index].layout.specs.items()}

    def _record(self, step: StepContext, experts: list[int], loads: list[int], tokens: int) -> None:
        self.last_routed = [expert for expert in dict.fromkeys(experts) if expert != DROPPED]
        if step.observer is not None:
            step.observer(self.index, self.last_routed, loads, tokens)
        for expert in self.last_routed:
            self.uses[expert] += loads[expert]
        if not self.cache.holds_everything:
            self.cache.weights.visit(self.index, loads, tokens)
        if self.maths.lora_scale:
            self.cache.adapters.visit(self.index, loads, tokens)
