"""A decoding step as one compiled call, in place of the sixty torch calls a layer that transformers makes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.decode.arguments import one_each, only_infers, single_tokens
from pagemoe.decode.blocks import Decoder, Mixer, Stock
from pagemoe.decode.check import CheckedBlocks
from pagemoe.decode.describe.decoder import describe
from pagemoe.decode.state import Sequences, Unfit, memory_dtype_of
from pagemoe.decode.watch import watch
from pagemoe.kernels.matrix import KINDS, cpu_kernels
from pagemoe.memory.needs import BATCH_SPARE_POSITIONS
from pagemoe.models.paged import PagedModel

if TYPE_CHECKING:  # it imports Numba
    from pagemoe.decode.cpu.step import Step

_MOST_SEQUENCES = 32  # of one cache. With more, a matrix library is the faster.


@dataclass
class _Known:
    """The model as it was last seen."""

    unchanged: Callable[[], bool]
    decoder: Decoder | None
    steps: "dict[torch.dtype, Step]" = field(default_factory=dict)  # by the dtype of the recurrent states

    def __post_init__(self) -> None:
        blocks = list(self.decoder.blocks()) if self.decoder else []
        self.mixers = [block for block in blocks if isinstance(block, Mixer)]
        self.has_stock = any(isinstance(block, Stock) for block in blocks)


class FusedDecoding:
    """Takes over a pass of one token for each sequence of a cache. transformers can still use the cache."""

    def __init__(self) -> None:
        self.enabled = True
        self._lock = threading.Lock()
        self._known: _Known | None = None
        self._blocks = CheckedBlocks("the CPU's decoding step")

    def decoder_of(self, model: PagedModel) -> Decoder | None:
        """The blocks that it runs, checked, or None if this model decodes through its modules."""
        known = self._look_at(model)
        return known.decoder if known else None

    def prepare(self, model: PagedModel) -> None:
        """Check and compile now, so that a reply does not pause at its second token."""
        if not model.training and (known := self._look_at(model)):
            self._step_of(model, known, torch.float32)

    def forward(self, model: PagedModel, arguments: dict[str, Any]) -> Any:
        """The model's output, or None if this pass is not one for the kernels."""
        if (given := single_tokens(model, arguments, _MOST_SEQUENCES)) is None:
            return None
        logits = self._run(model, given[0], [given[1]])
        return None if logits is None else internals.causal_output(logits[:, None], given[1].cache)

    def forward_many(self, model: PagedModel, tokens: list[int], caches: list[Any]) -> Tensor | None:
        """A token for each of several caches, reading each weight once. Each gets the bits that it would alone."""
        if model.pager.cache.elsewhere or (batch := one_each(caches)) is None:
            return None
        return self._run(model, torch.tensor(tokens, device="cpu"), batch)

    def release(self, cache: Any) -> None:
        """Let go of this cache's store, which would otherwise stay alive while transformers extends the cache."""
        for step in self._known.steps.values() if self._known else ():
            step.bindings.release(cache)

    def _run(self, model: PagedModel, ids: Tensor, batch: Sequence[Sequences]) -> Tensor | None:
        experts = model.pager.cache
        if not only_infers(model) or (experts.elsewhere and len(ids) > 1):
            return None
        if (known := self._look_at(model)) is None or known.decoder is None:
            return None
        if not known.decoder.placeholders.isdisjoint(ids.tolist()):
            return None
        if known.has_stock and not all(_needs_no_mask(known.decoder, sequences) for sequences in batch):
            return None
        if (step := self._step_of(model, known, memory_dtype_of(known.mixers, batch[0].cache.layers))) is None:
            return None
        x = known.decoder.embedding(ids).float() * known.decoder.embedding_factor
        with experts.in_use():
            try:
                step.bind(batch, BATCH_SPARE_POSITIONS if len(ids) > 1 else 0)
            except Unfit:
                return None
            threads = cpu_kernels().use_threads(torch.get_num_threads())
            return step.run(x, batch, model.pager.step, threads, experts.prefetch and not experts.all_loaded)

    def _look_at(self, model: PagedModel) -> _Known | None:
        if not self.enabled or model.pager.cache.planner.device.type != "cpu":
            return None
        with self._lock:
            if self._known is None or not self._known.unchanged():
                unchanged = watch(model)
                self._known = unchanged and _Known(_with_experts(model, unchanged), self._describe(model))
            return self._known

    def _describe(self, model: PagedModel) -> Decoder | None:
        if model.dtype not in KINDS or not _worth_running(describe(model)) or cpu_kernels() is None:
            return None
        from pagemoe.decode.cpu.check import RUNNER

        decoder = self._blocks.of(model, RUNNER)
        return decoder if _worth_running(decoder) else None

    def _step_of(self, model: PagedModel, known: _Known, memory_dtype: torch.dtype) -> "Step | None":
        if known.decoder is not None and memory_dtype not in known.steps and memory_dtype in KINDS:
            from pagemoe.decode.cpu.step import Step

            blocks = *known.decoder.layers, *known.decoder.head
            known.steps[memory_dtype] = Step(known.decoder, blocks, model.dtype, memory_dtype)
        return known.steps.get(memory_dtype)


def _needs_no_mask(decoder: Decoder, sequences: Sequences) -> bool:
    """A stock mixer is given one sequence and no mask, so its cache must hold just what it is to see."""
    return sequences.padding == [0] and tuple(map(cache_layers.window_of, sequences.cache.layers)) == decoder.windows


def _worth_running(decoder: Decoder | None) -> bool:
    """Not if every layer is stock: one pass of the modules then serves a whole batch."""
    return decoder is not None and not all(isinstance(layer.blocks[0], Stock) for layer in decoder.layers)


def _with_experts(model: PagedModel, unchanged: Callable[[], bool]) -> Callable[[], bool]:
    """A program also holds how each layer's pages are laid out, and who runs them."""
    pager = model.pager

    def state() -> list[object]:
        return [*pager.dispatchers.values(), *(pages.layout for pages in pager.cache.weights.layers.values())]

    first = state()
    return lambda: unchanged() and state() == first
