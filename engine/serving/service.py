"""A model loaded for conversations, with its KV cache in the memory plan."""

from collections.abc import Callable
from typing import Any

from pagemoe.chat.prompts import Prompts
from pagemoe.checkpoint.writing import Progress
from pagemoe.decode.warm_start import remember, warm_up
from pagemoe.loader.build import ModelLoader
from pagemoe.memory.needs import Workload
from pagemoe.memory.plan import halvings
from pagemoe.options import SamplingParams
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.serving.constraints import Vocabulary
from pagemoe.serving.prefix_cache import NextTurn
from pagemoe.serving.sampler import end_tokens_of
from pagemoe.serving.scheduler import Limits, Scheduler
from pagemoe.serving.sequence import Event, Sequence

CONTEXT, LEAST_CONTEXT = 32_768, 4096
_CACHE_SHARE = 4  # the default context is halved while the caches would take over this part of the budget
# Replies under way wait for a pass that they share. A longer prompt has passes of its own, which pause for them.
_PASS_TOKENS = 1024


class Service:
    def __init__(
        self,
        source: str,
        *,
        max_batch: int = 1,
        max_queue: int = 0,
        max_context: int | None = None,
        cache_tokens: int | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `build_paged`."""
        loader = ModelLoader(source, trainable=None, **options)
        self.tokenizer = loader.source.tokenizer()
        longest = getattr(loader.skeleton.config, "max_position_embeddings", None) or CONTEXT
        context = max_context or min(longest, CONTEXT, cache_tokens or CONTEXT)
        if cache_tokens is not None and cache_tokens < context:
            raise PagemoeError(f"--cache-tokens {cache_tokens} cannot hold one --max-context of {context} tokens")

        longest_pass = loader.planner.trunk.pass_tokens

        def limits(context: int, cache_tokens: int | None) -> Limits:
            return Limits(
                context=context,
                cache_tokens=cache_tokens or context * min(2, max_batch),
                pass_tokens=max(min(context, _PASS_TOKENS, longest_pass), 2 * max_batch),
                long_tokens=min(context, longest_pass),
                batch=max_batch,
                queue=max_queue,
            )

        self.lowered_from: int | None = None  # the default context, if the budget made it shorter
        while max_context is None and context > LEAST_CONTEXT and _crowds(loader, limits(context, None)):
            self.lowered_from, context = self.lowered_from or context, max(LEAST_CONTEXT, context // 2)
        shorter = [
            ({"max_context": n} | ({"cache_tokens": n} if cache_tokens else {}), limits(n, cache_tokens and n))
            for n in (context, *halvings(context, least=256))
        ]
        chosen = limits(context, cache_tokens)
        self.model = loader.build(_workload(chosen), [(flags, _workload(each)) for flags, each in shorter])
        self.prompts, self.scheduler = Prompts(self.tokenizer, context), Scheduler(self.model, chosen)
        self._next_turn = NextTurn(self.tokenizer)
        self.vocabulary = self.model.pager.cache.planner.trunk.vocabulary
        ends = {*end_tokens_of(self.model.generation_config, self.tokenizer), *self.prompts.end_tokens}
        self.tokens = Vocabulary(self.tokenizer, self.vocabulary, ends)

    def warm_up(self, progress: Progress | None = None) -> None:
        warm_up(self.model, progress)
        self.scheduler.warm_up()

    def new_sequence(
        self, prompt: list[int], params: SamplingParams, emit: Callable[[Event], None], **options: Any
    ) -> Sequence:
        if unknown := [token for token in (*prompt, *params.logit_bias) if not 0 <= token < self.vocabulary]:
            raise PagemoeError(f"there is no token {unknown[0]}: this model has {self.vocabulary}")
        sequence = Sequence(prompt, params, self.model, self.tokenizer, emit, **options)
        sequence.marks = {self._next_turn.repeats(prompt)}
        return sequence

    def close(self) -> None:
        remember(self.model.provenance.checkpoint, self.model.pager)
        self.model.pager.close()


def _crowds(loader: ModelLoader, limits: Limits) -> bool:
    """Whether these limits' caches take over their share of the device's budget, or leave no plan that fits."""
    workload = _workload(limits)
    try:
        budget = loader.planner.solve(workload).device_limit
    except PlanError:
        return True
    return loader.planner.trunk.cache_bytes(workload.context, workload.sequences) > budget // _CACHE_SHARE


def _workload(limits: Limits) -> Workload:
    """One context more than the caches, since a sequence exists twice while it is copied."""
    tokens, context = max(limits.pass_tokens, limits.long_tokens), limits.cache_tokens + limits.context
    return Workload(
        tokens=tokens, context=context, sequences=limits.batch + 1, snapshots=limits.snapshots, longest=limits.context
    )
