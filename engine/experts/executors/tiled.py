"""The executor of grouped GEMMs on a GPU: `ExpertMaths` for a wave at a time, in a fixed number of launches.

SwiGLU is fused into the products on either side of it. Other activations, and the gradients of biases, are left
to torch, on a copy of each expert's rows so that their place in the wave cannot change a bit.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pagemoe.experts.driver import Arrival
from pagemoe.experts.executors.launches import Adapter, GateGradient, Member, Rows, Tiling, Wave
from pagemoe.experts.maths import BIAS, LORA_A, LORA_B, ExpertMaths, swiglu
from pagemoe.experts.routing import Routing
from pagemoe.kernels.precision import add_into
from pagemoe.pager.pool import Page

# A wave's rows for each token. Their scratch is within what `Trunk.working_bytes` allows for one expert's products.
_ROWS_PER_TOKEN = 2


class _Projected(NamedTuple):
    rows: Rows
    low: Rows | None  # the input through the first half of the adapter, and scaled


class _Pass:
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor) -> None:
        self._maths, self._routing = maths, routing
        self.experts: Sequence[int] = routing.experts
        self._assignments, tokens = routing.by_expert()
        self._x = Rows(hidden.detach().contiguous(), tokens)
        # Pairing each gate with its up would scatter the reads of a transposed matrix.
        self._fused = maths.first is not None and maths.activation is swiglu and not maths.transposed

    def divide(self, experts: list[int], slots: int) -> list[list[int]]:
        """A wave takes at most half of a pool that cannot hold the layer, so that the next loads meanwhile."""
        most, loads = slots if slots >= len(experts) else max(1, slots // 2), self._routing.loads
        groups: list[list[int]] = []
        room = 0
        for expert in experts:
            if loads[expert] > room or len(groups[-1]) == most:
                groups.append([])
                room = _ROWS_PER_TOKEN * self._routing.token_count
            groups[-1].append(expert)
            room -= loads[expert]
        return groups

    def _wave(self, arrivals: Sequence[Arrival]) -> Wave:
        starts, loads = self._routing.starts, self._routing.loads
        return Wave([Member(e, starts[e], loads[e], page, grad) for e, page, grad, _ in arrivals], self._x.values)

    def _lower(self, wave: Wave, x: Rows, name: str, *, back: bool) -> Rows | None:
        if not self._maths.lora_scale:
            return None
        return wave.lower(x, wave.page[name + LORA_B].T if back else wave.page[name + LORA_A], self._maths.lora_scale)

    def _project(self, wave: Wave, x: Rows, name: str, *, into: Rows | None = None, gate: bool = False) -> _Projected:
        low, matrix = self._lower(wave, x, name, back=False), self._maths.matrix(wave.page, name)
        adapter = Adapter(low.values, wave.page[name + LORA_B]) if low else None
        bias = wave.page.get(name + BIAS)
        return _Projected(wave.project(x, matrix, into=into, bias=bias, adapter=adapter, gate=gate), low)


class Forward(_Pass):
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor, weights: Tensor, outputs: int) -> None:
        super().__init__(maths, routing, hidden)
        self._weights, self._rows = weights, Rows(routing.new_rows(outputs, hidden.dtype), self._assignments)

    def add_wave(self, arrivals: Sequence[Arrival]) -> None:
        maths, wave, inner = self._maths, self._wave(arrivals), self._x
        if maths.first is not None:
            inner = self._project(wave, inner, maths.first, gate=self._fused).rows
            if not self._fused:
                inner = Rows(torch.cat([maths.activation(inner.values[span].clone()) for span in wave.spans]))
        self._project(wave, inner, maths.last, into=self._rows)

    def finish(self) -> Tensor:
        return self._routing.combine(self._rows.values, self._weights)


class Backward(_Pass):
    def __init__(self, maths: ExpertMaths, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor) -> None:
        super().__init__(maths, routing, hidden)
        self._dy = Rows(dy.detach().to(hidden.dtype).contiguous(), self._x.places)
        self._factors = weights.detach().reshape(-1).float().contiguous()
        self._d_rows = Rows(routing.new_rows(hidden.shape[1], hidden.dtype), self._assignments)
        self._d_factors = torch.zeros_like(self._factors)
        self._dots: Tensor | None = None

    def add_wave(self, arrivals: Sequence[Arrival]) -> Tensor | None:
        """Returns the squared norms of the wave's gradient pages, by expert."""
        maths, wave = self._maths, self._wave(arrivals)
        h, low = self._project(wave, self._x, maths.first) if maths.first else (None, None)
        inner, d_low = self._through_last(wave, h)  # `h` now holds its own gradient
        if maths.last + BIAS in wave.page:
            self._through_last_bias(wave)
        if wave.gradient:
            self._accumulate(wave, maths.last, inner, self._dy, self._lower(wave, inner, maths.last, back=False), d_low)
        if maths.first is not None and h is not None:
            d_low = self._pull(wave, h, maths.first, into=self._d_rows).low
            self._accumulate(wave, maths.first, self._x, h, low, d_low)
            for member, span in (
                zip(wave.members, wave.spans, strict=True) if maths.first + BIAS in wave.gradient else ()
            ):
                _add_to(member.gradient, maths.first + BIAS, h.values[span].to(torch.float32, copy=True).sum(0))
        return wave.squares(len(self._routing.loads)) if wave.gradient else None

    def finish(self) -> tuple[Tensor, Tensor]:
        d_factors = self._d_factors if self._dots is None else self._d_factors + self._dots.sum(1)
        return self._routing.combine(self._d_rows.values), d_factors

    def _pull(
        self, wave: Wave, dy: Rows, name: str, *, into: Rows | None = None, gate: GateGradient | bool = False
    ) -> _Projected:
        low, matrix = self._lower(wave, dy, name, back=True), self._maths.matrix(wave.page, name)
        adapter = Adapter(low.values, wave.page[name + LORA_A].T) if low else None
        return _Projected(wave.project(dy, matrix, back=True, into=into, adapter=adapter, gate=gate), low)

    def _through_last(self, wave: Wave, h: Rows | None) -> _Projected:
        """Take `dy` back to `h`, in place. Returns the last projection's input times each row's factor."""
        if self._fused and h is not None:
            if self._dots is None:
                tiles = Tiling.of(h.values.dtype).tiles(h.values.shape[1] // 2, gate_gradient=True)
                self._dots = self._factors.new_zeros((len(self._factors), tiles))
            gate = GateGradient(h.values, self._assignments, self._factors, self._dots)
            return self._pull(wave, self._dy, self._maths.last, gate=gate)
        pulled = self._pull(wave, self._dy, self._maths.last)
        for _, span, assignments, tokens in self._each(wave):
            d_inner, factors = pulled.rows.values[span].to(torch.float32, copy=True), self._factors[assignments, None]
            inner, pull_back = self._maths.activate(h.values[span].clone()) if h else (self._x.values[tokens], None)
            self._d_factors[assignments] = torch.linalg.vecdot(d_inner, inner.float())
            pulled.rows.values[span], d_inner = inner * factors, (d_inner * factors).to(inner.dtype)
            if h is None or pull_back is None:
                self._d_rows.values[assignments] = d_inner
            else:
                h.values[span] = pull_back(d_inner)
        return pulled

    def _through_last_bias(self, wave: Wave) -> None:
        name = self._maths.last + BIAS
        for member, _, assignments, tokens in self._each(wave):
            dy = self._dy.values[tokens].float()
            self._d_factors[assignments] += dy @ member.page[name].float()
            if name in wave.gradient:
                _add_to(member.gradient, name, self._factors[assignments] @ dy)

    def _accumulate(self, wave: Wave, name: str, x: Rows, dy: Rows, low: Rows | None, d_low: Rows | None) -> None:
        if name in wave.gradient:
            wave.add_outer(name, *((x, dy) if self._maths.transposed else (dy, x)))
        if name + LORA_A in wave.gradient and low and d_low:
            wave.add_outer(name + LORA_A, d_low, x)
            wave.add_outer(name + LORA_B, dy, low)

    def _each(self, wave: Wave) -> Iterator[tuple[Member, slice, Tensor, Tensor]]:
        """Each member, its rows of scratch, its assignments and its tokens."""
        assert self._x.places is not None
        for member, span in zip(wave.members, wave.spans, strict=True):
            own = slice(member.start, member.start + member.load)
            yield member, span, self._assignments[own], self._x.places[own]


def _add_to(gradient: Page | None, name: str, value: Tensor) -> None:
    if gradient is not None:
        add_into(gradient.tensors[name], value, fresh=gradient.fresh)
