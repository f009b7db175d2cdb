"""Every use of torch's private calls. When a release of it breaks pagemoe, the repair belongs here."""

import copy
import functools
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

transforms_active = torch._C._are_functorch_transforms_active  # inside torch.func
will_execute = torch._C._will_engine_execute_node  # whether the running backward pass reaches a node
backward_id = torch._C._current_graph_task_id  # of the running backward pass
accumulating = torch.autograd._is_checkpoint_valid  # false under `torch.autograd.grad`, which fills no `.grad`
no_function_modes = torch._C.DisableTorchFunction
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
fused_adamw_ = torch._fused_adamw_
GLOBAL_HOOK_TABLES = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


def in_backward() -> bool:
    """True inside a backward pass, and so also while a checkpointed layer is recomputed."""
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    """Rises with each write in place."""
    return tensor._version


@functools.cache
def cpu_has_bf16() -> bool:
    if platform.machine().lower() in ("x86_64", "amd64"):
        return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache
def cpu_has_amx() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and torch.cpu._is_amx_tile_supported()


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_hooks, module._forward_pre_hooks


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._modules, module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unshare_tensors(shell: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give a shallow copy tables of its own, and return them: its parameters, then its buffers."""
    shell._parameters, shell._buffers = dict(shell._parameters), dict(shell._buffers)
    return shell._parameters, shell._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def with_children(module: nn.Module, replacements: Mapping[nn.Module | None, nn.Module]) -> nn.Module:
    """A shallow copy in which some children are others."""
    shell = copy.copy(module)
    shell._modules = {name: replacements.get(child, child) for name, child in module._modules.items()}
    return shell


def unhooked_copy(module: nn.Module, *, deep: bool = True) -> Any:
    """A copy that shares the weights but has no hooks. Its descendants are such copies too, if it is `deep`."""
    shell = copy.copy(module)
    vars(shell).update({name: type(table)() for name, table in vars(module).items() if name.startswith("_forward_")})
    if deep:
        shell._modules = {name: None if m is None else unhooked_copy(m) for name, m in module._modules.items()}
    return shell


@contextmanager
def outside_function_modes() -> Iterator[None]:
    """Unlike under `no_function_modes`, the block can enter modes of its own."""
    with ExitStack() as stack:
        for _ in torch.overrides._get_current_function_mode_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield
