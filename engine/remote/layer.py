"""A model's layers on servers. No expert is ever left out: after a server comes a replica, and then the disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint.source import Source
from pagemoe.experts.executors.token import Token
from pagemoe.experts.layer import ExpertLayer, Gradients
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.routing import Routing
from pagemoe.experts.step import StepContext
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.pager.layout import Key
from pagemoe.remote import requests
from pagemoe.remote.connection import Request
from pagemoe.remote.fingerprint import describe, fingerprint, fingerprints
from pagemoe.remote.peers import Peer, contact, log
from pagemoe.remote.wire import RemoteError, all_finite


class Servers:
    """What one model has of its servers. Its plan leaves out each layer for as long as some server runs it."""

    def __init__(self, addresses: Iterable[str]) -> None:
        self.peers = contact(addresses)
        self._layers: dict[int, RemoteExpertLayer] = {}
        self._warned = False

    def attach(self, pager: ExpertPager) -> None:
        """Wrap the layers that are served. Call once the pager has its layers, and before it is planned."""
        self._pager = pager
        for peer in self.peers:
            pager.on_close.append(peer.close)
            if foreign := peer.offer.layers.keys() - pager.layers.keys():
                raise PagemoeError(
                    f"{peer.connection.address} serves another model: {peer.offer.model} with experts in layer "
                    f"{min(foreign)}, where this one has none"
                )
        for index in sorted({index for peer in self.peers for index in peer.offer.layers}):
            self._layers[index] = pager.dispatchers[index] = RemoteExpertLayer(pager.layers[index], self)
            pager.cache.never_train(index)
        pager.cache.leave_out(self._layers)

    def check_weights(self, source: Source) -> None:
        """Call once the pager has its pages."""
        for index, own in fingerprints([layer.local for layer in self._layers.values()], source).items():
            layer = self._layers[index]
            layer.fingerprint, layer.checked = own, layer.state()
            for peer in self.peers:
                if peer.offer.layers.get(index, own) != own:
                    raise PagemoeError(
                        f"{peer.connection.address} does not hold this model's weights for layer {index}: it "
                        f"serves {peer.offer.model}, and this is {describe(source, layer.local)}; give both the same "
                        "source and dtype"
                    )

    def look_for_returns(self) -> None:
        for peer in self.peers:
            if peer.failure is not None and peer.has_returned():
                if any(peer in layer.servers() for layer in self._layers.values()):
                    log.warning("the expert server at %s is back", peer.connection.address)
                    self._plan()
                else:
                    peer.fail(peer.connection.error("FAILED_PRECONDITION", "it now serves other weights"))

    def warn_of_frozen_experts(self) -> None:
        if not self._warned:
            self._warned, count = True, len(self._pager.layers)
            log.warning("warning: served experts do not train: those of %d of the %d layers", len(self._layers), count)

    def give_up_on(self, peer: Peer, error: RemoteError) -> None:
        peer.fail(error)
        orphans = self._plan() & peer.offer.layers.keys()
        log.warning("warning: using %s in place of %s", "the disk" if orphans else "a replica", error)

    def _plan(self) -> set[int]:
        """Make room for the layers that no server runs now, and return them."""
        cache, planner = self._pager.cache, self._pager.cache.planner
        served = {index for index, layer in self._layers.items() if any(layer.servers())}
        if served != cache.elsewhere:
            slots = planner.plan.slots["weights"]
            cache.leave_out(served)
            try:
                planner.adopt(planner.workload)
            except PlanError:  # `resident` now comes to more slots than the budget holds
                planner.budget = replace(planner.budget, resident=slots)
            with cache.in_use():
                pass
        return self._layers.keys() - served


class RemoteExpertLayer:
    """Its experts are frozen, also while the local layer runs them, so training does not depend on what failed."""

    def __init__(self, local: ExpertLayer, servers: Servers) -> None:
        self.local, self.index, self._servers = local, local.index, servers
        self.fingerprint = ""
        self.checked: tuple[object, ...] = ()  # the `state` in which the fingerprint was taken
        self._version_checked = -1

    def forward(self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        with self.local.computing(hidden):
            routing = Routing(index, self.local.count)
            ahead = self.local.announce(step, routing, self.local.predictor)
            here = partial(self.local.run_forward, step, routing, hidden, weights, ahead)
            return self._run(requests.forward, (hidden, index, weights), ahead, lambda: [here()])[0].to(hidden.dtype)

    def backward(
        self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> Gradients:
        if train:
            self._servers.warn_of_frozen_experts()
        inputs = hidden, index, weights, dy.contiguous()
        with self.local.computing(hidden):
            here = partial(self.local.backward, step, *inputs, False)
            d_hidden, d_weights = self._run(requests.backward, inputs, self.local.wanted_before(), here)
            return d_hidden, d_weights

    def decode(self, step: StepContext, tokens: Sequence[Token], threads: int) -> np.ndarray:
        """A call takes one token. Several come only while no layer is served."""
        ahead = self.local.announce_tokens(step, tokens)
        here = partial(self.local.run_tokens, tokens, threads, ahead)
        if len(tokens) > 1:
            return here()
        inputs = torch.from_numpy(tokens[0].x[None]), torch.from_numpy(np.array([tokens[0].experts], np.int64))
        return self._run(requests.decode, inputs, ahead, lambda: torch.from_numpy(here()))[0].numpy()[None]

    def servers(self) -> Iterator[Peer]:
        return (peer for peer in self._servers.peers if peer.serves(self.index, self.fingerprint))

    def state(self) -> tuple[object, ...]:
        """Changes whenever this layer's pages may have."""
        pools = self.local.cache.inputs_of(self.index)
        return self.local.layout, [{k: n for k, n in pool.versions.items() if k[0] == self.index} for pool in pools]

    def _run(
        self,
        make: Callable[..., Request],
        inputs: tuple[Tensor, ...],
        ahead: list[Key],
        local: Callable[[], Iterable[Tensor]],
    ) -> list[Tensor]:
        self._check_unchanged()
        self._servers.look_for_returns()
        self.local.cache.read_ahead(ahead)
        fields: dict[str, Any] = {"layer": self.index, "fingerprint": self.fingerprint}
        if ahead and make is not requests.backward:
            fields["ahead"] = [expert for _, expert in ahead]
        for peer in self.servers():
            try:
                return _call_in_pieces(peer, make, fields, inputs)
            except RemoteError as error:
                if not all_finite(*inputs):  # then no server is to blame for a reply that is not finite
                    break
                self._servers.give_up_on(peer, error)
        try:
            return list(local())
        except (OSError, PagemoeError) as error:
            failures = (str(p.failure) for p in self._servers.peers if p.failure and self.index in p.offer.layers)
            causes = "; ".join((*failures, f"the disk: {error}"))
            raise PagemoeError(f"nothing can run the experts of layer {self.index}: {causes}") from error

    def _check_unchanged(self) -> None:
        """Loading a run or a state dict, or casting the model, can leave the servers with other weights than these."""
        if self._version_checked == self.local.version and self.checked[0] is self.local.layout:
            return
        if (state := self.state()) != self.checked and fingerprint(self.local) != self.fingerprint:
            raise PagemoeError(
                f"the experts of layer {self.index} have been changed or cast here, and its servers hold the old "
                "ones; serve the new weights, or build the model without remote"
            )
        self.checked, self._version_checked = state, self.local.version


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
