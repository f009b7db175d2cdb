"""Attention that never holds a whole matrix of scores, nor a whole mask.

torch's fused kernels keep no scores, but they know no sinks, want values as wide as keys, and take a mask only
whole. So heads are padded to suit them, and masked queries go in blocks, each with only the keys that it can see.
Short inputs and single tokens go to transformers' own function, unchanged.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pagemoe.checkpoint import internals
from pagemoe.kernels.attention import attend_on_cpu
from pagemoe.memory.needs import KEPT_MASK_KEYS, NARROW_BLOCK, QUERY_BLOCK
from pagemoe.models.recompute import checkpointed
from pagemoe.pager import interrupts
from pagemoe.pager.buffers import round_up
from pagemoe.torch_internals import transforms_active

_PREFIX = "pagemoe_"
_HEAD_MULTIPLE = 8  # that a GPU's kernels need

Attended = tuple[Tensor, Tensor | None]  # [batch, queries, heads, width], and the weights if they were made


def attend_in_blocks(model: nn.Module, *, on_trial: bool = False) -> bool:
    """Switch a model to this attention, unless its layers would then take a path meant for another.

    `on_trial`, a long pass raises if a layer does not hand its mask on as it is. Sparse attention, for one, does not.
    """
    stock = internals.attention_of(model)
    if stock not in ("sdpa", "eager") or internals.branches_on_attention(model):
        return False
    attend, mask = (functools.partial(f, eager=stock == "eager") for f in (_on_trial if on_trial else _attend, _mask))
    internals.use_attention(model, _PREFIX + "trial_" * on_trial + stock, attend, mask)
    return True


class BlockMask:
    """What transformers would make a `[batch, 1, queries, keys]` mask of. All layers of one kind share it."""

    ndim = 4

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        self._keys_seen: dict[tuple[int, int], slice] = {}
        self.is_local = arguments.get("local_size") is not None
        self.is_plain_causal = internals.is_plain_causal(arguments)

    def block(self, rows: slice, columns: slice) -> Tensor:
        """True where a query sees a key."""
        sizes = {"q_length": rows.stop - rows.start, "kv_length": columns.stop - columns.start}
        starts = {"q_offset": rows.start, "kv_offset": columns.start}
        moved = {name: self._arguments.get(name, 0) + start for name, start in starts.items()}
        return internals.stock_mask(eager=False)(**self._arguments | sizes | moved)

    def keys_seen(self, rows: slice) -> slice:
        if (rows.start, rows.stop) not in self._keys_seen:
            every = slice(0, self._arguments["kv_length"])
            seen = self.block(rows, every).view(torch.uint8).amax(dim=(0, 1, 2))
            places = [0, every.stop - 1] if seen.is_meta else seen.nonzero()[:, 0].tolist() or [0]
            self._keys_seen[rows.start, rows.stop] = slice(places[0], places[-1] + 1)
        return self._keys_seen[rows.start, rows.stop]


def _mask(*, eager: bool, **arguments: Any) -> Tensor | BlockMask | None:
    if isinstance(arguments.get("attention_mask"), BlockMask):  # `generate` made it, for a static cache
        return arguments["attention_mask"]
    queries = arguments["q_length"]
    if queries == 1 or queries * arguments["kv_length"] < NARROW_BLOCK**2 or transforms_active():
        return internals.stock_mask(eager=eager)(**arguments)
    # A static cache's offsets are tensors, which it moves on as its layers are filled.
    offsets = {name: int(arguments[name]) for name in ("q_offset", "kv_offset") if name in arguments}
    return BlockMask(arguments | offsets)


def _on_trial(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Attended:
    given = mask[0] if mask else options.pop("attention_mask")
    if not isinstance(given, BlockMask) or any(isinstance(o, Tensor) and o.dim() > 2 for o in options.values()):
        raise NotImplementedError
    return _attend(module, query, key, value, given, **options)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | BlockMask | None,
    *,
    eager: bool,
    **options: Any,
) -> Attended:
    """`query` is `[batch, heads, queries, width]`."""
    stock, mask, queries = internals.stock_attention(module, eager=eager), attention_mask, query.shape[2]
    if not isinstance(mask, BlockMask):
        with _without_cudnn(query):
            return stock(module, query, key, value, mask, **options)
    sinks, dropout = options.get("s_aux") if eager else None, options.get("dropout", 0.0)
    # An eager function is the family's own. Only one that takes sinks says through its arguments what it does.
    fusable = (sinks is not None or not eager) and options.get("softcap") is None
    fused = functools.partial(_fused, sinks=sinks, scale=options.get("scaling"), dropout=dropout)
    if internals.wants_attention_weights(module, options):
        whole = mask.block(slice(0, queries), slice(0, key.shape[2]))
        return stock(module, query, key, value, _additive(whole, query) if eager else whole, **options)
    makes_scores = not fusable or (dropout > 0 and query.is_cpu)
    if mask.is_plain_causal and not makes_scores:
        return fused(query, key, value, None), None

    def block(rows: slice, columns: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        parts, seen = (query[:, :, rows], key[:, :, columns], value[:, :, columns]), mask.block(rows, columns)
        if fusable:
            return fused(*parts, seen)
        return stock(module, *parts, _additive(seen, query) if eager else seen, **options)[0]

    outputs = []
    for rows in _blocks(queries, NARROW_BLOCK if mask.is_local or makes_scores else QUERY_BLOCK):
        interrupts.check()
        columns = mask.keys_seen(rows)
        attend: Callable[..., Tensor] = functools.partial(block, rows, columns)
        if makes_scores or columns.stop - columns.start > KEPT_MASK_KEYS:
            attend = functools.partial(checkpointed, query, attend)
        outputs.append(attend(query, key, value))
    return torch.cat(outputs, dim=1), None


def _blocks(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _additive(seen: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(seen.shape).masked_fill_(~seen, torch.finfo(like.dtype).min)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor | None,
    *,
    sinks: Tensor | None,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """With no mask, it is causal."""
    queries, width, outputs = query.shape[2], query.shape[3], value.shape[3]
    scale = width**-0.5 if scale is None else scale
    if not dropout and (output := attend_on_cpu(query, key, value, seen, sinks, scale)) is not None:
        return output
    if sinks is not None:
        query, key, value, seen = _with_sink(query, key, value, seen, sinks.float() / scale)
    if query.shape[3] != value.shape[3]:
        common = round_up(max(query.shape[3], value.shape[3]), _HEAD_MULTIPLE)
        query, key, value = (
            t if t.shape[3] == common else F.pad(t, (0, common - t.shape[3])) for t in (query, key, value)
        )
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and query.is_cuda and (seen is not None or not _suits_flash(query)):
        # The one other kernel that keeps no scores does not group heads.
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    with _without_cudnn(query):
        output = F.scaled_dot_product_attention(
            query, key, value, seen, dropout, is_causal=seen is None, scale=scale, enable_gqa=groups > 1
        )
    return output[:, :, -queries:, :outputs].transpose(1, 2).contiguous()


def _suits_flash(query: Tensor) -> bool:
    return query.itemsize == 2 and query.shape[3] <= 256 and torch.cuda.get_device_capability(query.device) >= (8, 0)


@contextmanager
def _without_cudnn(query: Tensor) -> Iterator[None]:
    """torch prefers cuDNN on Hopper, and that builds a plan for every new length."""
    if turns_off := query.is_cuda and torch.backends.cuda.cudnn_sdp_enabled():
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if turns_off:
            torch.backends.cuda.enable_cudnn_sdp(True)


def _with_sink(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """A sink is a first key that all queries see, with no value. It reads its score from new columns of the query."""
    high = scores.to(query.dtype)
    columns = torch.stack([high, (scores - high.float()).to(query.dtype)], -1)  # two, so that bf16 loses none of it
    query = torch.cat([query, columns[None, :, None].expand(*query.shape[:3], 2)], -1)
    key, value = F.pad(key, (0, 2, 1, 0)), F.pad(value, (0, 0, 1, 0))
    key[:, :, 0, -2:] = 1
    if seen is None:  # a first query too, which keeps the diagonal in its place
        return F.pad(query, (0, 0, 1, 0)), key, value, None
    return query, key, value, F.pad(seen, (1, 0), value=True)
