"""The way into the graphs, and the way back out to transformers' modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.decode.arguments import one_each, only_infers, single_tokens
from pagemoe.decode.blocks import Decoder
from pagemoe.decode.check import CheckedBlocks
from pagemoe.decode.graphs.device import CudaDevice, Device
from pagemoe.decode.paths import obstacle, paged_pools
from pagemoe.decode.state import Sequences
from pagemoe.decode.watch import watch
from pagemoe.kernels.selfcheck import Check
from pagemoe.memory.needs import GRAPH_SEQUENCES
from pagemoe.models.paged import PagedModel

if TYPE_CHECKING:
    from pagemoe.decode.graphs.session import Session
    from pagemoe.decode.graphs.steps import Step


class GraphDecoding:
    """Takes over a pass of one token for each of up to 16 sequences that continue their caches."""

    def __init__(self, open_device: Callable[[torch.device], Device] = CudaDevice, kind: str = "cuda") -> None:
        self.failure: str | None = None  # once set, the modules do all decoding
        self._open_device, self._kind = open_device, kind
        self._session: Session | None = None
        self._still_unfit: Callable[[], bool] | None = None
        self._blocks = CheckedBlocks("the GPU's decoding step")

    def applies_to(self, model: PagedModel) -> bool:
        return model.pager.cache.planner.device.type == self._kind

    def prepare(self, model: PagedModel, *, watched: bool = False) -> None:
        """Capture the step of a single sequence now, so that a reply does not pause at its second token."""
        with self._ready(model, 1, watched):
            pass

    def decoder_of(self, model: PagedModel) -> Decoder | None:
        """The blocks that it captures, checked, or None if this model decodes through its modules."""
        if self.failure or obstacle(model) is not None:
            return None
        from pagemoe.decode.graphs.check import runner_on

        runner = runner_on(self._open_device(model.device), model.pager.cache.planner.trunk.top_k)
        decoder = self._blocks.of(model, runner)
        if self._blocks.failure:
            self.failure = f"its kernels failed their check: {self._blocks.failure}"
        return decoder

    def forward(self, model: PagedModel, arguments: dict[str, Any]) -> Any:
        """The model's output, or None if this pass is not one for a graph."""
        if (given := single_tokens(model, arguments, GRAPH_SEQUENCES)) is None:
            return None
        logits = self._advance(model, given[0], [given[1]])
        return None if logits is None else internals.causal_output(logits[:, None], given[1].cache)

    def forward_many(self, model: PagedModel, tokens: list[int], caches: list[Any]) -> Tensor | None:
        """The logits of a token for each of several caches, which may differ in length."""
        if (batch := one_each(caches)) is None or len(tokens) > GRAPH_SEQUENCES:
            return None
        return self._advance(model, torch.tensor(tokens, device=model.device), batch)

    def release(self, cache: Any) -> None:
        """Let go of this cache's store, which would otherwise stay alive while transformers extends the cache."""
        if self._session is not None:
            self._session.bindings.release(cache)

    def close(self) -> None:
        self._session = self._still_unfit = None

    def _advance(self, model: PagedModel, ids: Tensor, batch: Sequence[Sequences]) -> Tensor | None:
        """The logits after `ids`, or None with nothing changed."""
        if not only_infers(model) or torch.is_autocast_enabled("cuda"):
            return None
        with self._ready(model, len(ids), model.pager.step.observer is not None) as ready:
            if ready is None or ((media := ready[0].decoder.placeholders) and not media.isdisjoint(ids.tolist())):
                return None
            return ready[0].advance(ready[1], ids, batch)

    @contextmanager
    def _ready(self, model: PagedModel, sequences: int, watched: bool) -> Iterator["tuple[Session, Step] | None"]:
        if self.failure or not self.applies_to(model):
            yield None
            return
        with model.pager.cache.in_use():
            ready = self._checked_step(model, sequences, watched)
            if ready is None:
                yield None
                return
            with ready[0].device.current():
                yield ready

    def _checked_step(self, model: PagedModel, sequences: int, watched: bool) -> "tuple[Session, Step] | None":
        with Check("a graph", "decoding falls back to transformers' modules") as check:
            try:
                if (session := self._current_session(model)) is None:
                    return None
                with session.device.current():
                    return session, session.step_for(model, sequences, watched)
            except BaseException:
                self._drop_session(model)
                raise
        self.failure = f"a graph failed its check: {check.failure}"
        return None

    def _current_session(self, model: PagedModel) -> "Session | None":
        if self._session is not None and self._session.is_current():
            return self._session
        if self._still_unfit is not None and self._still_unfit():
            return None
        self._drop_session(model)
        if (decoder := self.decoder_of(model)) is None:
            self._still_unfit = watch(model)
            return None
        from pagemoe.decode.graphs.session import Session

        with torch.inference_mode(False):
            self._session = Session(model, decoder, self._open_device(model.device))
        return self._session

    def _drop_session(self, model: PagedModel) -> None:
        self.close()
        for pool in paged_pools(model.pager).values():
            pool.end_loan()
