"""torch's operations on the stand-in.

torch works out most results' shapes itself, allocates them, and asks a back end only to fill them. Those fills and the
operations in place are queued. The rest need their inputs at once, so the stream first catches up.
"""

import functools
import threading
import weakref
from contextlib import contextmanager

import torch

from stand_in import counts
from stand_in.memory import CPU_KERNEL, host_view, is_pinned, on_device, place, poisoned, resize
from stand_in.streams import current_stream, default_stream, plain_cpu

aten = torch.ops.aten
_NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten._index_put_impl_}
_device_generators = weakref.WeakValueDictionary()  # by address, since a kernel gets a new Python object for each


class Generator(torch._C.Generator):
    """A CPU generator that remembers which device it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        generator._device = torch.device(device)
        if generator._device.type == "cuda":
            _device_generators[generator._cdata] = generator
        return generator

    @property
    def device(self):
        return self._device


@functools.cache
def default_generator():
    return Generator("cuda:0").manual_seed(1)


def register(library, fallbacks):
    fallbacks.fallback(_dispatch, "PrivateUse1")
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "resize_": resize, "_copy_from": _copy}
    for name, function in own.items():
        library.impl(name, function, "PrivateUse1")
    # As on CUDA, `Module.to` then moves a parameter in place, which keeps tied weights tied.
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    for operation in (aten.convolution.default, aten.convolution_backward.default):  # whose defaults only raise
        library.impl(operation, functools.partial(_dispatch, operation), "PrivateUse1")


def _empty(size, *, dtype=None, memory_format=None, **_):
    return on_device(poisoned(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu")))


def _empty_strided(size, stride, *, dtype=None, **_):
    return on_device(poisoned(torch.empty_strided(size, stride, dtype=dtype, device="cpu")))


def _copy(source, target, non_blocking=False):
    stream, crosses = current_stream(), source.is_cpu or target.is_cpu
    pinned = crosses and is_pinned(source if source.is_cpu else target)
    if crosses and stream is not default_stream():
        main = threading.current_thread() is threading.main_thread()
        for watching in counts.active:
            watching.transfers.append(counts.Transfer("up" if source.is_cpu else "down", pinned, main))
    into, values = (tensor.detach() if tensor.is_cpu else host_view(tensor) for tensor in (target, source))
    if source.is_cpu and not pinned:
        values = values.clone()  # CUDA stages pageable memory before it returns
    counts.count("launches")
    stream.enqueue(functools.partial(into.copy_, values))
    if crosses and not (non_blocking and (pinned or source.is_cpu)):
        stream.synchronize()
    return target


@functools.cache
def _written(operation):
    """The position and name of each argument that an operation writes to."""
    arguments = operation._schema.arguments
    return [(i, a.name) for i, a in enumerate(arguments) if a.alias_info is not None and a.alias_info.is_write]


def _dispatch(operation, *args, **kwargs):
    if operation.is_view or operation.overloadpacket is aten.set_:  # the CPU's kernels only do arithmetic on strides
        return operation.redispatch(CPU_KERNEL, *args, **kwargs)
    written = [args[i] if i < len(args) else kwargs[name] for i, name in _written(operation)]
    _refuse_mixing(operation, args, kwargs, written)
    counts.count("launches")
    stream, syncs = current_stream(), _needs_the_host(operation, args)
    host_args = _mapped(_for_the_cpu, _numbers_restored(operation, args))
    host_kwargs = {name: _mapped(_for_the_cpu, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    work, random = functools.partial(operation, *host_args, **host_kwargs), _is_random(operation)
    outputs = (written[0] if len(written) == 1 else tuple(written)) if operation._schema.returns else None
    if written and all(tensor.numel() for tensor in _leaves(written)) and not (syncs or random):
        stream.enqueue(work)
        return outputs
    if syncs:
        counts.count("syncs")
    stream.run()
    if not written:
        with _drawing_on_the_device(random):
            return _mapped(on_device, work())
    with _drawing_on_the_device(random), plain_cpu():
        work()
    for (i, name), tensor in zip(_written(operation), written, strict=True):
        if not tensor.numel():  # the operation has given it a size
            place(tensor, host_args[i] if i < len(args) else host_kwargs[name])
    return outputs


def _leaves(values):
    """This and `_mapped` stand for torch's pytrees, which would take a third of the time."""
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else (value,))]


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _numbers_restored(operation, args):
    """torch hands over a scalar that it had wrapped as a plain number, and only some operations take that back."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return args
    kinds = {bool: torch.bool, int: torch.int64, float: torch.float64}
    return tuple(
        torch.tensor(value, dtype=kinds[type(value)]) if type(value) in kinds and str(named.type) == "Tensor" else value
        for named, value in zip(operation._schema.arguments, args, strict=False)
    )


def _for_the_cpu(tensor):
    if tensor.is_cpu:
        return tensor.detach().clone()  # a scalar or an index, which is read at the launch
    return host_view(tensor) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _refuse_mixing(operation, args, kwargs, written):
    """As on CUDA, a CPU tensor may be a scalar that is only read, or an index into a device tensor."""
    indexing = operation.overloadpacket in _INDEXING
    leaves = _leaves((*(args[:1] + args[2:] if indexing else args), *kwargs.values()))
    stray = any(isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.dim() for leaf in leaves)
    if stray or any(tensor.is_cpu for tensor in _leaves(written)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got cuda:0 and cpu")
    if any(isinstance(leaf, torch._C.Generator) and leaf._cdata not in _device_generators for leaf in leaves):
        raise RuntimeError(f"Expected a 'cuda' device type for generator, but {operation} got 'cpu'")


def _needs_the_host(operation, args):
    if operation.overloadpacket in _INDEXING:  # reading through a mask has already called `nonzero`
        return operation.overloadpacket is not aten.index and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
    return not _NEEDS_THE_HOST.isdisjoint(operation.tags)


def _is_random(operation):
    return torch.Tag.nondeterministic_seeded in operation.tags


@contextmanager
def _drawing_on_the_device(random):
    """Some operations take no generator, so the device's state is lent to the CPU's."""
    if not random:
        yield
        return
    kept = torch.get_rng_state()
    torch.set_rng_state(default_generator().get_state())
    try:
        yield
    finally:
        default_generator().set_state(torch.get_rng_state())
        torch.set_rng_state(kept)
