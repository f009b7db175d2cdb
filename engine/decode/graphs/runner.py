"""The way into the graphs, and the way back out to transformers' modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.decode.arguments import is_plain, left_padding
from pagemoe.decode.cpu.linear import untracked
from pagemoe.decode.graphs.device import CudaDevice, Device
from pagemoe.decode.paths import MOST_SEQUENCES, obstacle
from pagemoe.decode.watch import watch
from pagemoe.kernels.selfcheck import Check
from pagemoe.models.paged import PagedModel

if TYPE_CHECKING:
    from pagemoe.decode.graphs.session import Session
    from pagemoe.decode.graphs.steps import Step


class GraphDecoding:
    """Takes over a pass of one token for each of up to 16 sequences that continue plain KV caches."""

    def __init__(self, open_device: Callable[[torch.device], Device] = CudaDevice, kind: str = "cuda") -> None:
        self.failure: str | None = None  # once set, the modules do all decoding
        self._open_device, self._kind = open_device, kind
        self._session: Session | None = None
        self._still_unfit: Callable[[], bool] | None = None

    def applies_to(self, model: PagedModel) -> bool:
        return model.pager.cache.planner.device.type == self._kind

    def prepare(self, model: PagedModel, *, watched: bool = False) -> None:
        """Capture the step of a single sequence now, so that a reply does not pause at its second token."""
        with self._ready(model, 1, watched):
            pass

    def forward(self, model: PagedModel, arguments: dict[str, Any]) -> Any:
        """The model's output, or None if this pass is not one for a graph."""
        ids, cache = arguments.get("input_ids"), internals.cache_in(arguments)
        if (
            ids is None
            or ids.shape[1:] != (1,)
            or ids.is_floating_point()
            or ids.device != model.pager.cache.planner.device
        ):
            return None
        if not is_plain(arguments) or not internals.plain_cache_layers(cache):
            return None
        length, positions = cache.get_seq_length(), arguments.get("position_ids")
        positions = torch.full_like(ids, length) if positions is None else positions
        padding = left_padding(arguments.get("attention_mask"), len(ids), length)
        if padding is None or positions.shape not in (ids.shape, (1, 1)) or len(cache.layers[0].keys) != len(ids):
            return None
        logits = self._advance(model, ids, positions, [cache], padding)
        return None if logits is None else internals.causal_output(logits[:, None], cache)

    def forward_many(self, model: PagedModel, tokens: list[int], caches: list[Any]) -> Tensor | None:
        """The logits of a token for each of several caches, which may differ in length."""
        if not all(map(internals.plain_cache_layers, caches)):
            return None
        ids, positions = torch.tensor([tokens, [cache.get_seq_length() for cache in caches]], device=model.device)
        return self._advance(model, ids[:, None], positions[:, None], caches, None)

    def close(self) -> None:
        self._session = self._still_unfit = None

    def _advance(
        self, model: PagedModel, ids: Tensor, positions: Tensor, caches: Sequence[Any], padding: Sequence[int] | None
    ) -> Tensor | None:
        """The logits after `ids`, `[sequences, 1]`, or None with nothing changed. `padding` needs a single cache."""
        if not 0 < len(ids) <= MOST_SEQUENCES or model.training or not untracked() or torch.is_autocast_enabled("cuda"):
            return None
        with self._ready(model, len(ids), model.pager.step.observer is not None) as ready:
            return None if ready is None else ready[0].advance(ready[1], ids, positions, caches, padding)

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
        if obstacle(model) is not None:
            self._still_unfit = watch(model)
            return None
        from pagemoe.decode.graphs.session import Session

        with torch.inference_mode(False):
            self._session = Session(model, self._open_device(model.device))
        return self._session

    def _drop_session(self, model: PagedModel) -> None:
        self.close()
        model.pager.cache.weights.end_loan()
