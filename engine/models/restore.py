"""Putting a save back into a model and its optimiser. Pages stay in the run's files until they are needed."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pagemoe.checkpoint.identity import check_identity
from pagemoe.checkpoint.manifest import FileRecord
from pagemoe.checkpoint.run import Run
from pagemoe.experts.module import pagers_of, trunk_parameters
from pagemoe.experts.pager import ExpertPager
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.origins import Assembly, StoredPage
from pagemoe.pager.reader import StoredTensor
from pagemoe.pager.spill_file import copy_rows
from pagemoe.seeds import derive_seed

if TYPE_CHECKING:
    from pagemoe.training.optimizer import PagedOptimizer


def random_state_name(data_rank: int, device: str) -> str:
    return f"random-state{f'-{data_rank}' if data_rank else ''}.{device}"


def trunk_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, each once."""
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
    return {**trunk_parameters(model), **buffers}


def check_resumable(run: Run, model: Any, optimizer: "PagedOptimizer") -> None:
    """What continuing a run needs, beyond what using it as a source does."""
    trained_with = run.manifest.training["optimizer"]
    if trained_with != optimizer.rule.describe():
        raise PagemoeError(f"{run.folder} was trained with {trained_with}, not {optimizer.rule.describe()}")
    if (provenance := getattr(model, "provenance", None)) is None or run.manifest.source is None:
        return
    if (run.manifest.lora and run.manifest.lora.scale) != (provenance.lora and provenance.lora.scale):
        raise PagemoeError(f"{run.folder} has other LoRA settings than this model; build the model from the run")
    saved = run.files("trunk")[0][1]
    for name, tensor in trunk_tensors(model).items():
        if name not in saved and provenance.pristine.get(name) != tensor._version:
            raise PagemoeError(f"this model has changed {name}, which {run.folder} has not; use the run as the source")


def restore_model(run: Run, model: Any, on_change: Callable[[], None] = lambda: None) -> None:
    """Refuses a run that does not match before it calls `on_change`. Damage shows only afterwards."""
    provenance, source = getattr(model, "provenance", None), run.manifest.source
    if (provenance is None) != (source is None):
        raise PagemoeError(f"{run.folder} was saved from another kind of model")
    if provenance is not None and source is not None:
        known = provenance.identity or source.files
        provenance.identity = check_identity(provenance.checkpoint, source.files, known)
    targets, saved = trunk_tensors(model), run.files("trunk")[0][1]
    for name in saved.keys() | (targets.keys() if provenance is None else ()):
        _check_match(run, name, saved.get(name), targets.get(name))
    pagers = pagers_of(model)
    _restore_pages(run, pagers, ("weights", "adapters"))
    on_change()
    for name, stored in saved.items():
        copy_rows(targets[name].detach(), stored)
    for pager in pagers:
        for bank in pager.layers.values():
            bank.version += 1


def restore_experts(run: Run, pager: ExpertPager) -> None:
    """The experts alone, for a process that has no trunk."""
    _restore_pages(run, [pager], ("weights", "adapters"))


def restore_training(run: Run, optimizer: "PagedOptimizer") -> None:
    training = run.manifest.training
    _restore_pages(run, optimizer.pagers, ("state",))
    for pager, steps, saved_pager in zip(optimizer.pagers, optimizer.expert_steps, training["pagers"], strict=True):
        steps.clear()
        for layer, values in saved_pager.items():
            bank = pager.layers[int(layer)]
            steps.update(
                {(bank.layer, e): count for e, count in enumerate(values["steps"]) if count and e in bank.held}
            )
            owned = optimizer.parallel.owned(bank)  # a save adds up the uses of all ranks
            bank.uses = [count if expert in owned else 0 for expert, count in enumerate(values["uses"])]
            bank.chosen = None if values["chosen"] is None else frozenset(values["chosen"])
        pager.planner.invalidate()
    saved = {name: tensor for _, tensors in run.files("trunk-state") for name, tensor in tensors.items()}
    optimizer.state.clear()
    for name, count in training["trunk_steps"].items():
        if name not in optimizer.trunk:
            raise PagemoeError(f"{run.folder} trained {name}, which is frozen in this model")
        if not optimizer.share.steps(optimizer.trunk[name]):
            continue
        state = optimizer.trunk_state(optimizer.trunk[name])
        state["step"] = count
        for key in state.keys() - {"step"}:
            _check_match(run, f"{name}.{key}", saved.get(f"{name}.{key}"), state[key])
            copy_rows(state[key], saved[f"{name}.{key}"])
    _restore_random_state(saved, optimizer.parallel.data_rank)
    optimizer.diverged = False


def _restore_random_state(saved: Mapping[str, StoredTensor], data_rank: int) -> None:
    cpu, cuda = (saved.get(random_state_name(data_rank, device)) for device in ("cpu", "cuda"))
    if cpu is None:  # the run had fewer ranks
        torch.manual_seed(derive_seed(saved[random_state_name(0, "cpu")][...].numpy().tobytes().hex(), data_rank))
        return
    torch.set_rng_state(cpu[...])
    if cuda is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(cuda[...])


def follow_save(run: Run, pagers: list[ExpertPager], kinds: tuple[str, ...]) -> None:
    """Read pages from the save that was just made of them. An older file frees no space while it is open."""
    for kind in kinds:
        for record, tensors in run.files(kind):
            pool = pagers[record.pager].pools[kind]
            for expert in _held(pagers, record):
                page = _page(run, tensors, expert, pool.layers[record.layer].layout.specs)
                pool.store.redirect((record.layer, expert), page)


def _restore_pages(run: Run, pagers: list[ExpertPager], kinds: tuple[str, ...]) -> None:
    """Everything is checked before anything changes."""
    if len(run.manifest.training["pagers"]) != len(pagers):
        raise PagemoeError(f"{run.folder} was saved from a model with other experts")
    found = []
    for kind in kinds:
        for record, tensors in run.files(kind):
            pool = pagers[record.pager].pools[kind]
            layer = pool.layers.get(record.layer)
            if layer is None or max(record.experts) >= layer.count:
                raise PagemoeError(f"{run.folder} has {kind} for experts of layer {record.layer} that this model lacks")
            held = _held(pagers, record)
            found += [(pool, (record.layer, e), _page(run, tensors, e, layer.layout.specs)) for e in held]
    for pager in pagers:
        for kind in kinds:
            pager.pools[kind].clear()
    for pool, key, page in found:
        pool.redirect(key, page)


def _held(pagers: list[ExpertPager], record: FileRecord) -> list[int]:
    held = pagers[record.pager].layers[record.layer].held
    return [expert for expert in record.experts if expert in held]


def _page(run: Run, tensors: Mapping[str, StoredTensor], expert: int, specs: Mapping[str, Any]) -> StoredPage:
    for name, spec in specs.items():
        _check_match(run, f"expert {expert}'s {name}", tensors.get(f"{expert}.{name}"), spec)
    return StoredPage({name: Assembly((tensors[f"{expert}.{name}"],)) for name in specs})


def _check_match(run: Run, name: str, saved: Any, wanted: Any) -> None:
    shapes = ["absent" if tensor is None else str(list(tensor.shape)) for tensor in (saved, wanted)]
    if shapes[0] != shapes[1]:
        raise PagemoeError(f"{name} is {shapes[0]} in {run.folder}, but {shapes[1]} in this model")
