"""Device tensors over host memory, and pinned host memory."""

import math
import weakref

import torch

from stand_in.streams import default_stream

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
pinned = {}  # the address and size of each range that `cudaHostRegister` holds
_from_pinned_allocator = weakref.WeakSet()


class _Allocation:
    """Kernels may reach freed memory through a table of addresses, since a stream's later work cannot overtake them."""

    def __init__(self, host):
        self.host, self._stream = host, default_stream()

    def __del__(self):
        self._stream.enqueue(self.host.nbytes)  # any method would do: the queue then holds the memory


def place(tensor, host):
    """Make a device tensor a view of this CPU tensor's memory, and return it."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.allocation = _Allocation(memory)
    return _SET.redispatch(CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride())


def on_device(host):
    return place(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def host_view(tensor):
    """The CPU tensor over a device tensor's memory. Queued work may not have reached it yet."""
    memory = tensor.untyped_storage().allocation.host
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def poisoned(host):
    host.untyped_storage().fill_(0xFF)
    return host


def resize(tensor, size, memory_format=None):
    if tuple(size) != tensor.shape:
        if (tensor.storage_offset() + math.prod(size)) * tensor.itemsize <= tensor.untyped_storage().nbytes():
            return torch.ops.aten.resize_.default.redispatch(CPU_KERNEL, tensor, size)
        assert not tensor.numel(), "the stand-in cannot grow a tensor that holds values"
        place(tensor, poisoned(torch.empty(size, dtype=tensor.dtype, device="cpu")))
    return tensor


def register(address, size, flags):
    """As `cudaHostRegister`, it returns an error code."""
    if any(start < address + size and address < start + length for start, length in list(pinned.items())):
        return "part or all of the requested memory range is already mapped"
    pinned[address] = size
    return 0


def unregister(address):
    return 0 if pinned.pop(address, None) else "pointer does not correspond to a registered memory region"


def pin_memory(tensor):
    copy = tensor.clone()
    _from_pinned_allocator.add(copy.untyped_storage())
    return copy


def is_pinned(tensor):
    address = tensor.data_ptr()
    for start, size in list(pinned.items()):
        if start <= address < start + size:
            if address + tensor.nbytes > start + size:
                raise RuntimeError("CUDA error: invalid argument: this memory runs past the end of a pinned range")
            return True
    return tensor.untyped_storage() in _from_pinned_allocator
