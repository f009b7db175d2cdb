"""A paged optimiser's whole state in memory, for `state_dict` and `load_state_dict`."""

from typing import TYPE_CHECKING, Any

from pagemoe.memory.machine import free_ram
from pagemoe.memory.plan import WINDOW
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.spill_file import copy_rows
from pagemoe.units import format_size

if TYPE_CHECKING:
    from pagemoe.training.optimizer import PagedOptimizer


def materialise_state(optimizer: "PagedOptimizer", stock: dict[str, Any]) -> dict[str, Any]:
    size = sum(len(pager.cache.state.versions) * pager.cache.state.slot_bytes for pager in optimizer.pagers)
    if size > free_ram():
        raise PagemoeError(f"the optimiser's state is {format_size(size)}, more than the free RAM; use Trainer.save")
    trunk = {i: {k: v if k == "step" else v[...] for k, v in state.items()} for i, state in stock["state"].items()}
    experts = []
    for pager, steps in zip(optimizer.pagers, optimizer.expert_steps, strict=True):
        with pager.cache.in_use(), pager.cache.state.stream(sorted(steps), window=WINDOW) as pages:
            experts.append(
                {
                    key: (steps[key], {n: t.to("cpu", copy=True) for n, t in tensors.items()})
                    for key, tensors, _ in pages
                }
            )
    return stock | {"state": trunk, "experts": experts, "rule": optimizer.rule.describe()}


def load_state(optimizer: "PagedOptimizer", saved: dict[str, Any]) -> None:
    sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)]
    if len(saved.get("experts", [None])) != len(optimizer.pagers) or sizes[0] != sizes[1]:
        raise PagemoeError("this state dict is not that of a paged optimiser for this model")
    if saved.get("rule") != optimizer.rule.describe():
        raise PagemoeError(f"this state dict is that of {saved.get('rule')}, not of {optimizer.rule.describe()}")
    optimizer.state.clear()
    for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update({key: value for key, value in theirs.items() if key != "params"})
        for parameter, number in zip(group["params"], theirs["params"], strict=True):
            if number in saved["state"]:
                state = optimizer.trunk_state(parameter)
                state["step"] = saved["state"][number]["step"]
                for part in state.keys() - {"step"}:
                    copy_rows(state[part], saved["state"][number][part])
    for pager, steps, experts in zip(optimizer.pagers, optimizer.expert_steps, saved["experts"], strict=True):
        pager.cache.state.clear()
        steps.clear()
        with pager.cache.in_use(), pager.cache.state.stream(list(experts), write=True, window=WINDOW) as pages:
            for key, tensors, _ in pages:
                steps[key], values = experts[key]
                for name, tensor in tensors.items():
                    tensor.copy_(values[name])
