"""A model's layers on servers. No expert is ever left out: after a server comes a replica, and then the disk."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint.source import Source
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.routing import Routing
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.remote import requests
from pagemoe.remote.connection import Request
from pagemoe.remote.fingerprint import describe, fingerprint, fingerprints
from pagemoe.remote.peers import Peer, contact, log
from pagemoe.remote.wire import RemoteError, all_finite


class Servers:
    """What one model has of its servers. Its plan leaves out each layer for as long as some server runs it."""

    def __init__(self, addresses: Iterable[str]) -> None:
        self.peers = contact(addresses)
        self._banks: list[RemoteExpertLayer] = []
        self._warned = False

    def kind_of(self, layer: int) -> Callable[[ExpertPager, int, ExpertMaths, str], ExpertLayer]:
        return (
            partial(RemoteExpertLayer, self) if any(layer in peer.offer.layers for peer in self.peers) else ExpertLayer
        )

    def attach(self, pager: ExpertPager) -> None:
        """Call once the pager has its banks, and before it is planned."""
        self._banks = [bank for bank in pager.layers.values() if isinstance(bank, RemoteExpertLayer)]
        for peer in self.peers:
            pager.on_close.append(peer.close)
            if foreign := peer.offer.layers.keys() - pager.layers.keys():
                raise PagemoeError(
                    f"{peer.connection.address} serves another model: {peer.offer.model} with experts in layer "
                    f"{min(foreign)}, where this one has none"
                )
        pager.leave_out(bank.layer for bank in self._banks)

    def check_weights(self, source: Source) -> None:
        """Call once the pager has its pages."""
        own = fingerprints(list(self._banks), source)
        for bank in self._banks:
            bank.fingerprint, bank.checked = own[bank.layer], bank.state()
            for peer in self.peers:
                if peer.offer.layers.get(bank.layer, bank.fingerprint) != bank.fingerprint:
                    raise PagemoeError(
                        f"{peer.connection.address} does not hold this model's weights for layer {bank.layer}: it "
                        f"serves {peer.offer.model}, and this is {describe(source, bank)}; give both the same "
                        "source and dtype"
                    )

    def look_for_returns(self) -> None:
        for peer in self.peers:
            if peer.failure is not None and peer.has_returned():
                if any(peer.serves(bank.layer, bank.fingerprint) for bank in self._banks):
                    log.warning("the expert server at %s is back", peer.connection.address)
                    self._plan()
                else:
                    peer.fail(peer.connection.error("FAILED_PRECONDITION", "it now serves other weights"))

    def warn_of_frozen_experts(self) -> None:
        if not self._warned:
            self._warned, count = True, len(self._banks[0].pager.layers)
            log.warning("warning: served experts do not train: those of %d of the %d layers", len(self._banks), count)

    def give_up_on(self, peer: Peer, error: RemoteError) -> None:
        peer.fail(error)
        orphans = self._plan() & peer.offer.layers.keys()
        log.warning("warning: using %s in place of %s", "the disk" if orphans else "a replica", error)

    def _plan(self) -> set[int]:
        """Make room for the layers that no server runs now, and return them."""
        pager = self._banks[0].pager
        served = {b.layer for b in self._banks if any(peer.serves(b.layer, b.fingerprint) for peer in self.peers)}
        if served != pager.elsewhere:
            planner, slots = pager.planner, pager.planner.plan.slots["weights"]
            pager.leave_out(served)
            try:
                planner.adopt(planner.workload)
            except PlanError:  # `resident` now comes to more slots than the budget holds
                planner.budget = replace(planner.budget, resident=slots)
            with pager.in_use():
                pass
        return {bank.layer for bank in self._banks} - served


class RemoteExpertLayer(ExpertLayer):
    """Its experts are frozen, also while they run from the disk, so training does not depend on what failed."""

    def __init__(self, servers: Servers, pager: ExpertPager, layer: int, maths: ExpertMaths, dispatch: str) -> None:
        super().__init__(pager, layer, maths, dispatch)
        self._servers = servers
        self.fingerprint = ""
        self.checked: tuple[object, ...] = ()  # the `state` in which the fingerprint was taken
        self._version_checked = -1

    @property
    def chosen(self) -> frozenset[int] | None:
        return frozenset()

    @chosen.setter
    def chosen(self, experts: frozenset[int] | None) -> None:
        """None of them trains, whichever are chosen."""

    def state(self) -> tuple[object, ...]:
        """Changes whenever this layer's pages may have."""
        pools = self.pager.weights, self.pager.adapters
        changed = [{key: n for key, n in pool.versions.items() if key[0] == self.layer} for pool in pools]
        return self.pager.weights.layers[self.layer].layout, changed

    def _forward(self, routing: Routing, hidden: Tensor, weights: Tensor) -> Tensor:
        local = partial(super()._forward, routing, hidden, weights)
        return self._run(requests.forward, (hidden, routing.index, weights), lambda: [local()])[0]

    def _backward(
        self, routing: Routing, hidden: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> tuple[Tensor, Tensor]:
        if train:
            self._servers.warn_of_frozen_experts()
        local = partial(super()._backward, routing, hidden, weights, dy, False)
        d_hidden, d_weights = self._run(requests.backward, (hidden, routing.index, weights, dy), local)
        return d_hidden, d_weights

    def _decode(self, x: np.ndarray, experts: list[int], threads: int) -> np.ndarray:
        local = partial(super()._decode, x, experts, threads)
        inputs = torch.from_numpy(x[None]), torch.from_numpy(np.array([experts], np.int64))
        return self._run(requests.decode, inputs, lambda: [torch.from_numpy(local())])[0].numpy()

    def _run(
        self, make: Callable[..., Request], inputs: tuple[Tensor, ...], local: Callable[[], Iterable[Tensor]]
    ) -> list[Tensor]:
        self._check_unchanged()
        self._servers.look_for_returns()
        self.read_ahead()
        fields: dict[str, Any] = {"layer": self.layer, "fingerprint": self.fingerprint}
        if self._ahead is not None and self._ahead[0] is self.next:
            fields["ahead"] = self._ahead[1]
        for peer in (peer for peer in self._servers.peers if peer.serves(self.layer, self.fingerprint)):
            try:
                return _call_in_pieces(peer, make, fields, inputs)
            except RemoteError as error:
                if not all_finite(*inputs):  # then no server is to blame for a reply that is not finite
                    break
                self._servers.give_up_on(peer, error)
        try:
            return list(local())
        except (OSError, PagemoeError) as error:
            failures = (str(p.failure) for p in self._servers.peers if p.failure and self.layer in p.offer.layers)
            causes = "; ".join((*failures, f"the disk: {error}"))
            raise PagemoeError(f"nothing can run the experts of layer {self.layer}: {causes}") from error

    def _check_unchanged(self) -> None:
        """Loading a run or a state dict, or casting the model, can leave the servers with other weights than these."""
        if self._version_checked == self.version and self.checked[0] is self.pager.weights.layers[self.layer].layout:
            return
        if (state := self.state()) != self.checked and fingerprint(self) != self.fingerprint:
            raise PagemoeError(
                f"the experts of layer {self.layer} have been changed or cast here, and its servers hold the old "
                "ones; serve the new weights, or build the model without remote"
            )
        self.checked, self._version_checked = state, self.version


def _call_in_pieces(
    peer: Peer, make: Callable[..., Request], fields: Mapping[str, Any], inputs: tuple[Tensor, ...]
) -> list[Tensor]:
    """One call, unless there are more tokens than the server takes at once."""

    def call(pieces: Iterable[Tensor]) -> list[Tensor]:
        request = make(fields, *pieces)
        reply = peer.connection.call(request).tensors
        return [reply[name].to(inputs[0].device) for name in request.reply]

    tokens, top_k = inputs[1].shape
    if tokens <= (most := peer.offer.tokens_per_call(top_k)):
        return call(inputs)
    replies = [call(pieces) for pieces in zip(*(tensor.split(most) for tensor in inputs), strict=True)]
    return [torch.cat(parts) for parts in zip(*replies, strict=True)]
