"""One layer's experts in a pager. This is the dispatch seam: autograd calls only `forward` and `backward`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pagemoe.experts import train_prefetch
from pagemoe.experts.executors import per_expert as grouped
from pagemoe.experts.executors import rectangle
from pagemoe.experts.executors.token import TokenExperts
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.routing import DROPPED, Routing
from pagemoe.pager.layout import Key, Tensors
from pagemoe.pager.pool import Page

if TYPE_CHECKING:
    from pagemoe.decode.cpu.lockstep import Token
    from pagemoe.experts.pager import ExpertPager

_DISPATCHERS = {"grouped": grouped, "rectangle": rectangle}
_WORTH_TRIMMING = 1 << 17  # bytes of input
_DENSE_SHARE = 0.75  # when a layer uses this share of its experts, the next is read whole
_FEW_TOKENS = 32  # unless the pass is this short: it then waits for the disk, and every needless read counts


def in_backward() -> bool:
    """True inside a backward pass, and so also while a checkpointed layer is recomputed."""
    return torch._C._current_graph_task_id() != -1


class ExpertLayer:
    def __init__(self, pager: "ExpertPager", layer: int, maths: ExpertMaths, dispatch: str) -> None:
        self.pager, self.layer, self.maths = pager, layer, maths
        self.count = pager.weights.layers[layer].count
        self.held = range(self.count)  # the experts that this rank pages
        specs = pager.weights.layers[layer].layout.specs
        self.input_size, self.output_size = (
            maths.shape(specs, maths.projections[0])[1],
            maths.shape(specs, maths.last)[0],
        )
        self.previous: ExpertLayer | None = None
        self.next: ExpertLayer | None = None
        self.guess_next: Callable[[Routing], list[int]] | None = None
        self.chosen: frozenset[int] | None = None  # if set, only these experts train
        self.uses = [0] * self.count  # tokens routed to each expert so far
        self.version = 0  # rises whenever weights change
        self._dispatcher = _DISPATCHERS[dispatch]
        self.last_routed: list[int] = []
        self._token_experts: TokenExperts | None = None
        self._ahead: tuple[ExpertLayer, list[int]] | None = None

    def forward(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        with self._computing(hidden):
            routing = Routing(index, self.count)
            self._ahead = None
            if not in_backward():
                self._record(
                    routing.choices() if routing.tokens == 1 else routing.experts, routing.loads, routing.tokens
                )
                self._ahead = (self.next, self._expected_next(routing)) if self.next else None
            return self._forward(routing, hidden, weights).to(hidden.dtype)

    def backward(
        self, hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `hidden` and `weights`. With `train`, those of the experts go to their pages."""
        with self._computing(hidden):
            self._ahead = (self.previous, self.previous.last_routed) if self.previous else None
            routing = Routing(index, self.count)
            d_hidden, d_weights = self._backward(routing, hidden, weights, dy.contiguous(), train)
            return d_hidden.to(hidden.dtype), d_weights.view(weights.shape).to(weights.dtype)

    def decode(self, x: np.ndarray, experts: list[int], guess: list[int], threads: int) -> np.ndarray:
        """`forward` for the fused decoder, which holds the pager and routes for itself: a row for each expert."""
        loads = [0] * self.count
        for expert in experts:
            loads[expert] = 1
        self.announce(experts, loads, 1, guess)
        return self._decode(x, experts, threads)

    def decode_many(self, tokens: list["Token"], threads: int) -> np.ndarray:
        """`decode` for a token from each of several sequences, on experts that are here."""
        chosen = [expert for token in tokens for expert in token.experts]
        guess = [expert for rank in zip(*(token.guess for token in tokens), strict=True) for expert in rank]
        self.announce(chosen, np.bincount(chosen, minlength=self.count).tolist(), len(tokens), guess)
        assert self._token_experts is not None
        return self._token_experts.run_many(tokens, threads)

    def announce(self, experts: list[int], loads: list[int], tokens: int, guess: list[int]) -> None:
        """Record a routing that was made elsewhere, and the next layer's experts that `read_ahead` should fetch."""
        self._record(experts, loads, tokens)
        self._ahead = (self.next, list(dict.fromkeys(guess))) if self.next and guess else None

    @property
    def replaceable(self) -> bool:
        """Whether a decoder may compute these experts itself, from this pager's slots."""
        return (
            type(self) is ExpertLayer and self._dispatcher is not rectangle and self.layer not in self.pager.elsewhere
        )

    # The next three do the computing. A bank whose experts run somewhere else overrides them.

    def _forward(self, routing: Routing, hidden: Tensor, weights: Tensor) -> Tensor:
        with train_prefetch.going_forward(self, recomputing=in_backward()):
            return self._dispatcher.forward(self, routing, hidden, weights)

    def _backward(
        self, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> tuple[Tensor, Tensor]:
        with train_prefetch.going_backward(self, train=train):
            return self._dispatcher.backward(self, routing, hidden, weights, dy, train)

    def _decode(self, x: np.ndarray, experts: list[int], threads: int) -> np.ndarray:
        assert self._token_experts is not None
        return self._token_experts.run(x, experts, threads)

    def token_experts(self) -> TokenExperts | None:
        """The kernel for a single token, if these experts suit it."""
        if self.pager.planner.device.type != "cpu" or self._dispatcher is not grouped:
            return None
        layout = self.pager.weights.layers[self.layer].layout
        if self._token_experts is None or self._token_experts.layout is not layout:
            self._token_experts = TokenExperts(self, layout)
        return self._token_experts if self._token_experts.usable else None

    def keys(self, experts: Sequence[int]) -> list[Key]:
        return [(self.layer, expert) for expert in experts]

    def resident_first(self, experts: Sequence[int]) -> list[int]:
        return [expert for _, expert in self.pager.weights.table.resident_first(self.keys(experts))]

    @contextmanager
    def pages(self, experts: Sequence[int], *, read_ahead: bool = True) -> Iterator[Iterator[tuple[int, Tensors]]]:
        """Each expert's weights and adapters. Resident ones come first, so they compute while the rest load."""
        order = self.resident_first(experts)
        with self.stream(order) as pages:
            # Once behind this layer's own loads, and again when its slots are free.
            if read_ahead:
                self.read_ahead()
            yield zip(order, pages, strict=True)
        if read_ahead:
            self.read_ahead()

    @contextmanager
    def stream(self, experts: Sequence[int], *, window: int | None = None) -> Iterator[Iterator[Tensors]]:
        """The same tensors, in the order given."""
        with self.pager.weights.stream(self.keys(experts), window=window) as weights:
            if not self.maths.lora_scale:
                yield (page.tensors for page in weights)
                return
            with self.pager.adapters.stream(self.keys(experts), window=window) as adapters:
                yield (page.tensors | adapter.tensors for page, adapter in zip(weights, adapters, strict=True))

    @contextmanager
    def pages_and_gradients(
        self, experts: Sequence[int], *, train: bool
    ) -> Iterator[Iterator[tuple[int, Tensors, Page | None]]]:
        """As `pages`, with the gradient page to add to for each expert that trains."""
        order = self.resident_first(experts)
        trained = [e for e in order if self.chosen is None or e in self.chosen] if train else []
        with ExitStack() as stack:
            pages = stack.enter_context(self.pages(order))
            gradients, finish = stack.enter_context(self.pager.gradients.collect(self.keys(trained)))

            def triples() -> Iterator[tuple[int, Tensors, Page | None]]:
                wanted = set(trained)
                for expert, page in pages:
                    gradient = next(gradients) if expert in wanted else None
                    yield expert, page, gradient
                    if gradient is not None:
                        finish(gradient, page)

            yield triples()

    @contextmanager
    def _computing(self, hidden: Tensor) -> Iterator[None]:
        with (
            self.pager.in_use(),
            torch._C.DisableTorchFunction(),
            torch.autocast(hidden.device.type, enabled=False),
        ):
            if hidden.is_cpu and hidden.nbytes >= _WORTH_TRIMMING:
                self.pager.planner.keep_to_plan()
            yield

    def _record(self, experts: list[int], loads: list[int], tokens: int) -> None:
        self.last_routed = [expert for expert in dict.fromkeys(experts) if expert != DROPPED]
        if self.pager.observer is not None:
            self.pager.observer(self, self.last_routed, loads, tokens)
        for expert in self.last_routed:
            self.uses[expert] += loads[expert]
        if not self.pager.holds_everything:
            self.pager.weights.visit(self.layer, loads, tokens)
        if self.maths.lora_scale:
            self.pager.adapters.visit(self.layer, loads, tokens)

    def _expected_next(self, routing: Routing) -> list[int]:
        assert self.next is not None
        if not self.pager.prefetch or self.pager.all_loaded:
            return []
        dense = len(routing.experts) >= _DENSE_SHARE * len(self.held)
        guess = self._guess(routing) if not dense or routing.tokens <= _FEW_TOKENS else []
        return sorted(self.next.held, key=self.next.uses.__getitem__, reverse=True) if dense and not guess else guess

    def _guess(self, routing: Routing) -> list[int]:
        return self.guess_next(routing) if self.guess_next else []

    def read_ahead(self) -> None:
        if self._ahead is not None and self.pager.prefetch:
            bank, experts = self._ahead
            if bank.layer not in self.pager.elsewhere:
                self.pager.weights.prefetch(bank.keys(experts))
