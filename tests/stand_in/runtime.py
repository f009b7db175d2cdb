"""Putting the stand-in where torch and Triton look for CUDA."""

import functools
import importlib.util
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from stand_in import counts, memory, operations, streams

MEMORY = 8 << 30
_libraries = []  # a library's kernels go when it is collected


def install():
    # torch refuses the name "cuda" for a back end, but lower-cases the name before it prints or parses a device.
    torch.utils.rename_privateuse1_backend("CUDA")
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(backend_registration._DummyDeviceGuard())
    assert torch.device("cuda") == torch.device("privateuseone"), "this torch does not let a back end pass for CUDA"
    _libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("aten", "_"))
    operations.register(*_libraries)
    vars(torch.cuda).update(_cuda_module())
    torch.Generator = operations.Generator
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    torch.Tensor.cuda = lambda tensor, device=None, non_blocking=False: tensor.to("cuda", non_blocking=non_blocking)
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = memory.pin_memory, memory.is_pinned
    if importlib.util.find_spec("triton"):
        from triton.runtime.jit import JITFunction

        JITFunction.__getitem__ = lambda kernel, grid: functools.partial(_launch, kernel, grid)
    from pagemoe.decode.graphs import runner

    runner.obstacle = lambda _: "the stand-in has no CUDA graphs"


def _cuda_module():
    generator = operations.default_generator()
    constants = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (7, 5),
        "get_device_name": "Stand-in",
        "get_amp_supported_dtype": [torch.float16, torch.bfloat16],
        "mem_get_info": (MEMORY, MEMORY),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "cudart": SimpleNamespace(cudaHostRegister=memory.register, cudaHostUnregister=memory.unregister),
    }
    constants |= dict.fromkeys(("_lazy_init", "set_device", "empty_cache"))
    constants |= dict.fromkeys(("device", "device_of"), nullcontext())
    found = {name: lambda *_, value=value, **__: value for name, value in constants.items()}
    names = ("Event", "Stream", "current_stream", "default_stream", "stream", "synchronize")
    found |= {name: getattr(streams, name) for name in names}
    return found | {
        "_initialized": True,
        "check_error": _check_error,
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }


def _check_error(error):
    if error:
        raise RuntimeError(f"CUDA error: {error}")


def _launch(kernel, grid, *arguments, **constants):
    from interpreter import interpreting

    def reachable(tensor):
        if tensor.is_cpu and not tensor.is_pinned():
            raise ValueError(f"{kernel.__name__} was given a CPU tensor, which Triton cannot reach")
        return tensor if tensor.is_cpu else memory.host_view(tensor)

    def work():
        with interpreting() as run:
            run(kernel, grid, *arguments, **constants)

    arguments, constants = tree_map_only(torch.Tensor, reachable, (arguments, constants))
    counts.count("launches")
    for watching in counts.active:
        watching.kernels[kernel.__name__] += 1
    streams.current_stream().enqueue(work)


@contextmanager
def triton_capable():
    """Report an Ampere card. The default is an older one, for which the engine leaves out the slow kernels."""
    from pagemoe.kernels.backends import runs_triton

    runs_triton.cache_clear()
    try:
        with mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)):
            yield
    finally:
        runs_triton.cache_clear()


@contextmanager
def with_graphs():
    """A graph is then its work, done again at each replay. That shows nothing of capture, but mixed devices fail."""
    from pagemoe.decode import paths
    from pagemoe.decode.graphs import device, runner

    tiles = device.Tiles(matrix=(128, 64), values=4096, splits=1, positions=64, pullers=1, words=1 << 13)
    with (
        mock.patch.object(runner, "obstacle", paths.obstacle),
        mock.patch.object(torch.cuda, "graph_pool_handle"),
        mock.patch.object(torch.Tensor, "__deepcopy__", lambda tensor, _: tensor.clone()),  # a storage cannot be
        mock.patch.multiple(device.CudaDevice, capture=lambda _, work: work() or work, tiles=tiles),
    ):
        yield
