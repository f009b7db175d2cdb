"""Noticing what a runner, which calls few modules or none, would silently skip: a user's hook, patch or module."""

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn

from pagemoe.torch_internals import GLOBAL_HOOK_TABLES, buffer_table, hook_tables, is_persistent, member_tables


class _Watch:
    """Notices a new hook, patch, submodule or weight. It is asked at every token, so its loops all run in C."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._attributes = modules, [vars(m) for m in modules]  # held, so that no id is reused
        self._hooks = [*GLOBAL_HOOK_TABLES, *(table for m in modules for table in hook_tables(m))]
        self._members: list[Any] = [table for m in modules for table in member_tables(m) if table]
        self._weights: list[Tensor] = [weight for m in modules for weight in m.parameters(recurse=False)]
        for module in modules:  # a rotary embedding replaces its other buffers as it goes, and is always called
            if kept := [b for name, b in module.named_buffers(recurse=False) if is_persistent(module, name)]:
                self._members.append(buffer_table(module))
                self._weights += kept
        self._first = self._state()

    def unchanged(self) -> bool:
        return self._state() == self._first

    def _state(self) -> list[int]:
        members = chain.from_iterable(map(dict.values, self._members))
        patches = map(dict.get, self._attributes, repeat("forward"))
        return [*map(len, self._hooks), *map(id, chain(members, patches)), *map(Tensor.data_ptr, self._weights)]


def watch(model: nn.Module) -> Callable[[], bool] | None:
    """What says whether the model is still as it is now, or None if a user's hook or module is in it."""
    modules = list(model.modules())
    return None if any(GLOBAL_HOOK_TABLES) or not all(map(_is_unhooked, modules[1:])) else _Watch(modules).unchanged


def _is_unhooked(module: nn.Module) -> bool:
    patch = [vars(module)["forward"]] if "forward" in vars(module) else []
    for hook in chain(*(table.values() for table in hook_tables(module)), patch):
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(("pagemoe.", "transformers.")):
            return False
    return type(module).__module__.startswith(("pagemoe.", "transformers.", "torch.nn."))
