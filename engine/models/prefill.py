"""Chunked prefill, layer by layer, for one sequence or several laid end to end.

A pass takes thousands of tokens of a prompt through each layer, so an expert is read once for all of them. Within a
layer, only the mixers take the pass in pieces: each sequence apart, with its own cache, and a recurrence a chunk at a
time. Norms, routers and experts see one batch, and nothing is padded. No size here depends on the budget.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.memory.needs import NARROW_BLOCK, SCAN_TOKENS
from pagemoe.models.paged import PagedModel
from pagemoe.models.shells import Stack, with_descendant, with_forward
from pagemoe.pager import interrupts
from pagemoe.torch_internals import transforms_active, unhooked_copy

_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")  # these rotate every token by the length of the pass that has it
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "cache_position")
_UNDERSTOOD = {*_PER_TOKEN, "attention_mask", "cache", "past_key_values", "use_cache", "logits_to_keep", "return_dict"}
_LOSS = {"labels", "shift_labels", "num_items_in_batch"}

Snapshot = dict[int, Any]  # by place, the cache's layers that forget their earlier lengths
_Call = tuple[tuple[Any, ...], dict[str, Any]]  # a layer's arguments


@dataclass
class Segment:
    """One sequence's tokens in a pass."""

    tokens: list[int]
    start: int
    cache: Cache | None
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # the pass fills these in, by the sequence's length

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Prefill:
    """What a model can do in pieces is found by trying it, the first time that it matters."""

    def __init__(self, model: PagedModel) -> None:
        self._stack, self._trunk = Stack.of(model), model.pager.cache.planner.trunk
        self._states = self._trunk.states
        self._model = model
        ropes = [getattr(module, "rope_type", None) for module in model.modules()]
        kinds = {kind for rope in ropes for kind in (rope.values() if isinstance(rope, dict) else [rope])}
        self._follows_length = not kinds.isdisjoint(_LENGTH_DEPENDENT_ROPES)

    @cached_property
    def continues(self) -> bool:
        """Whether a prompt in pieces gives what it gives whole."""
        return self._agrees([(3,), (1,), (2,), (4,)])

    @cached_property
    def shares(self) -> bool:
        """Whether sequences can share a pass."""
        return not self._follows_length and self.continues and self._agrees([(3, 2), (1, 4), (3, 1)])

    def passes(self, model: PagedModel, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments of each pass that a call should take. Each continues the cache of the one before."""
        length, kept, most = _length(arguments), arguments.get("logits_to_keep"), self._trunk.pass_tokens
        use_cache = arguments.get("use_cache")
        use_cache = getattr(model.config, "use_cache", False) if use_cache is None else use_cache
        if length <= most or not use_cache or type(kept) is not int or not 0 < kept <= most:
            return [arguments]
        if not _is_plain(model, arguments, _UNDERSTOOD) or self._follows_length or not self.continues:
            return [arguments]
        ends = [*range(most, length - kept + 1, most), length]
        return [arguments | _cut(arguments, start, end, length) for start, end in pairwise([0, *ends])]

    def chunked(self, model: PagedModel, arguments: dict[str, Any]) -> PagedModel:
        """The model to run a call of transformers' kind on: itself, unless the pass is long."""
        if _length(arguments) <= NARROW_BLOCK or not self._trunk.forgets:
            return model
        if not _is_plain(model, arguments, _UNDERSTOOD | _LOSS) or not self.continues:
            return model
        return self._shell(model, [Segment([], 0, None)], [], None)

    def in_segments(
        self, model: PagedModel, segments: Sequence[Segment], pause: Callable[[], None] | None = None
    ) -> PagedModel:
        """The model to run the segments' tokens on. One segment takes its cache as usual, and several take none."""
        calls = [self._calls_for(model, segment) for segment in segments] if len(segments) > 1 else []
        return self._shell(model, segments, calls, pause)

    def _calls_for(self, model: PagedModel, segment: Segment) -> list[_Call]:
        """The masks and positions that each layer would be given for this segment alone."""
        calls: list[_Call] = []

        def record(*args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            return args[0] if args else kwargs["hidden_states"]

        layers = [unhooked_copy(layer, deep=False) for layer in self._stack.layers(model)]
        for layer in layers:
            layer.forward = record
        backbone = self._stack.with_layers(model, layers).base_model
        backbone.forward(**inputs_of([segment], model.device), use_cache=True, **internals.cache_keyword(segment.cache))
        return calls

    def _shell(
        self, model: PagedModel, segments: Sequence[Segment], calls: list[list[_Call]], pause: Callable[[], None] | None
    ) -> PagedModel:
        layers = self._stack.layers(model)
        for place, layer in enumerate(layers):
            joint: list[_Call] = []
            for name, index in self._stack.mixers[place].items():
                mixer = layer.get_submodule(name)
                scans = index < len(self._states) and self._states[index].is_recurrent
                mix = partial(_scan, partial(internals.new_cache, model)) if scans else _attend
                own = [each[place] for each in calls]
                apart = partial(_mix_apart, partial(mix, mixer.forward, index), segments, joint, own)
                apart = apart if pause is None else partial(_then, pause, apart)
                layer = with_descendant(layer, name, with_forward(mixer, apart))
            layers[place] = with_forward(layer, partial(_run_layer, layer.forward, joint, pause if place else None))
        return self._stack.with_layers(model, layers)

    def _agrees(self, passes: list[tuple[int, ...]]) -> bool:
        """Whether sequences that take these many tokens in each pass give what each gives whole and alone."""
        lengths = [sum(counts) for counts in zip(*passes, strict=True)]
        sample, vocabulary = self._stack.sample(self._model), self._trunk.vocabulary
        texts = [[(37 * i + 101 * n + 11) % vocabulary for i in range(size)] for n, size in enumerate(lengths)]
        try:
            with torch.no_grad(), internals.quiet():
                found = self._trace(sample, texts, passes)
                for text, outputs in zip(texts, found, strict=True):
                    expected = self._trace(sample, [text], [(len(text),)])[0]
                    if not all(map(_close, outputs, expected)):
                        return False
                # Rounding could hide a slight leak from one sequence into the next, but not from this.
                return len(texts) == 1 or torch.equal(
                    self._trace(sample, [texts[0][::-1], texts[1]], passes)[1][-1], found[1][-1]
                )
        except Exception:  # the family's code may refuse in any way
            return False

    def _trace(self, sample: PagedModel, texts: list[list[int]], passes: list[tuple[int, ...]]) -> list[list[Tensor]]:
        """For each text, what every mixer gave and then the last hidden states."""
        outputs: list[Tensor] = []
        mixers = zip(self._stack.layers(sample), self._stack.mixers, strict=True)
        hooks = [
            layer.get_submodule(name).register_forward_hook(lambda _, __, output: outputs.append(_hidden(output)))
            for layer, names in mixers
            for name in names
        ]
        segments = [Segment([], 0, internals.new_cache(sample) if len(texts) > 1 else None) for _ in texts]
        traces: list[list[list[Tensor]]] = [[] for _ in texts]
        try:
            for counts in passes:
                for segment, text, count in zip(segments, texts, counts, strict=True):
                    segment.start = segment.end
                    segment.tokens = text[segment.start : segment.start + count]
                    segment.snapshots = {segment.end - 1: {}} if count > 2 else {}  # which cuts a recurrence's pass
                backbone = self.in_segments(sample, segments).base_model
                output = backbone(**inputs_of(segments, sample.device), **caching(segments))
                outputs.append(output.last_hidden_state)
                if len(segments) == 1:
                    segments[0].cache = internals.cache_in(output)
                for trace, pieces in zip(traces, zip(*(o.split(counts, 1) for o in outputs), strict=True), strict=True):
                    trace.append(list(pieces))
                outputs.clear()
        finally:
            for hook in hooks:
                hook.remove()
        return [[torch.cat(pieces, 1) for pieces in zip(*trace, strict=True)] for trace in traces]


def inputs_of(segments: Sequence[Segment], device: torch.device) -> dict[str, Tensor]:
    row = partial(torch.tensor, device=device)
    return {
        "input_ids": row([[token for segment in segments for token in segment.tokens]]),
        "position_ids": row([[segment.start + i for segment in segments for i in range(len(segment.tokens))]]),
    }


def caching(segments: Sequence[Segment]) -> dict[str, Any]:
    return (
        {"use_cache": False} if len(segments) > 1 else {"use_cache": True, **internals.cache_keyword(segments[0].cache)}
    )


def _length(arguments: dict[str, Any]) -> int:
    given = next((arguments[name] for name in ("input_ids", "inputs_embeds") if arguments.get(name) is not None), None)
    return given.shape[1] if given is not None and given.dim() > 1 else 0


def _is_plain(model: PagedModel, arguments: dict[str, Any], understood: set[str]) -> bool:
    if torch.is_grad_enabled() or transforms_active():
        return False
    mask, cache = arguments.get("attention_mask"), internals.cache_in(arguments)
    if not (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)) or not cache_layers.grows_by_itself(cache):
        return False
    others = [value for name, value in arguments.items() if name not in understood]
    others += [getattr(model.config, name, None) for name in ("output_hidden_states", "output_attentions")]
    return all(value is None or value is False for value in others)


def _cut(arguments: dict[str, Any], start: int, end: int, length: int) -> dict[str, Any]:
    given = {name: arguments[name] for name in _PER_TOKEN if arguments.get(name) is not None}
    cut = {name: t[:, start:end] if name == "inputs_embeds" else t[..., start:end] for name, t in given.items()}
    if (mask := arguments.get("attention_mask")) is not None:  # it covers the cache's tokens too
        cut["attention_mask"] = mask[:, : mask.shape[1] - length + end]
    return cut if end == length else cut | {"logits_to_keep": 1}


def _run_layer(
    forward: Callable[..., Any], joint: list[_Call], before: Callable[[], None] | None, *args: Any, **kwargs: Any
) -> Any:
    if before is not None:
        before()
    joint.append((args, kwargs))
    try:
        return forward(*args, **kwargs)
    finally:
        joint.clear()


def _then(after: Callable[[], None], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    after()
    return output


def _mix_apart(
    mix: Callable[..., Any],
    segments: Sequence[Segment],
    joint: list[_Call],
    own: list[_Call],
    *args: Any,
    **kwargs: Any,
) -> Any:
    hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states"), args)
    if len(segments) == 1:
        return mix(segments[0], hidden, *args, **kwargs)
    outputs, (given, named) = [], joint[0]
    for segment, piece, (own_given, own_named) in zip(
        segments, hidden.split([len(p.tokens) for p in segments], 1), own, strict=True
    ):
        own_named = named | own_named
        # Whatever the layer passes on is exchanged for this segment's own.
        pairs = [*zip(given, own_given, strict=True), *((value, own_named[name]) for name, value in named.items())]
        swaps = {id(shared): alone for shared, alone in pairs if not isinstance(shared, bool | int | None)}
        changed = {n: own_named[n] if n in named and v is named[n] else swaps.get(id(v), v) for n, v in kwargs.items()}
        changed[internals.cache_argument(kwargs)] = segment.cache
        outputs.append(mix(segment, piece, *(swaps.get(id(value), value) for value in args), **changed))
    return _joined(outputs)


def _attend(
    forward: Callable[..., Any], index: int, segment: Segment, hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    cache = kwargs.get(internals.cache_argument(kwargs))
    if cache is None or index >= len(cache.layers) or not cache_layers.is_plain_window(layer := cache.layers[index]):
        return forward(hidden, *args, **kwargs)
    with cache_layers.window_snapshots(layer, [length - segment.start for length in segment.snapshots]) as taken:
        output = forward(hidden, *args, **kwargs)
    for snapshot, kept in zip(segment.snapshots.values(), taken, strict=True):
        snapshot[index] = kept
    if hidden.shape[1] > 1:  # the window is a view, which would keep all of the pass's keys alive
        cache_layers.compact(layer)
    return output


def _scan(
    new_cache: Callable[[], Cache],
    forward: Callable[..., Any],
    index: int,
    segment: Segment,
    hidden: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    name, (rows, length, _) = internals.cache_argument(kwargs), hidden.shape
    size = max(NARROW_BLOCK, SCAN_TOKENS // rows // NARROW_BLOCK * NARROW_BLOCK)
    cuts = sorted({*range(0, length, size), *(end - segment.start for end in segment.snapshots), length})
    if len(cuts) > 2 and kwargs.get(name) is None:
        kwargs[name] = new_cache()
    outputs = []
    for start, end in pairwise(cuts):
        interrupts.check()
        # A padding mask is the one argument with a value for each token.
        cut = {n: v[:, start:end] for n, v in kwargs.items() if isinstance(v, Tensor) and v.shape == (rows, length)}
        outputs.append(forward(hidden[:, start:end], *args, **kwargs | cut))
        if (snapshot := segment.snapshots.get(segment.start + end)) is not None:
            snapshot[index] = cache_layers.copy_of(kwargs[name].layers[index])
    return _joined(outputs)


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _joined(outputs: list[Any]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    hidden = torch.cat([_hidden(output) for output in outputs], dim=1)
    return hidden if isinstance(outputs[0], Tensor) else (hidden, *[None] * (len(outputs[0]) - 1))


def _close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 0.05 if expected.itemsize < 4 else 1e-3
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
