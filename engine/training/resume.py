"""Continuing a run: the model, then the optimiser's state and the random state."""

from collections.abc import Mapping
from functools import partial

import torch

from pagemoe.checkpoint.run import Run
from pagemoe.models.restore import check_match, restore_module, restore_pages
from pagemoe.models.saved_view import WRAPPER, SavedView
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.reader import StoredTensor
from pagemoe.pager.spill_file import copy_rows
from pagemoe.seeds import derive_seed
from pagemoe.training.optimizer import PagedOptimizer
from pagemoe.training.run_contents import random_state_name


def view_for(run: Run, optimizer: PagedOptimizer) -> SavedView:
    """The optimiser's module as this run saved it. Raises unless the run can be continued with them."""
    trained_with, module = run.manifest.training["optimizer"], optimizer.view.module
    if trained_with != optimizer.rule.describe():
        raise PagemoeError(f"{run.folder} was trained with {trained_with}, not {optimizer.rule.describe()}")
    # A run with no source may hold a wrapper with all of the built model inside it.
    view = SavedView(module, whole=run.manifest.source is None and optimizer.view.built is not module)
    if (view.built is None) != (run.manifest.source is None):
        raise PagemoeError(f"{run.folder} was saved from another kind of model")
    if len(run.manifest.training["pagers"]) != len(view.pagers):
        raise PagemoeError(f"{run.folder} was saved from a model with other experts")
    if view.built is None:
        return view
    lora, saved = view.built.provenance.lora, run.files("trunk")[0][1]
    theirs = run.manifest.lora
    if (theirs and (theirs.scale, theirs.targets)) != (lora and (lora.scale, lora.targets)):
        raise PagemoeError(f"{run.folder} has other LoRA settings than this model; build the model from the run")
    if run.manifest.adapter != view.built.provenance.adapter_checksum:
        raise PagemoeError(f"{run.folder} was not trained on top of this model's adapter; use the run as the source")
    for name in sorted(view.changed() - saved.keys()):
        if not name.startswith(WRAPPER):
            raise PagemoeError(f"this model has changed {name}, which {run.folder} has not; use the run as the source")
    return view


def resume(run: Run, view: SavedView, optimizer: PagedOptimizer) -> None:
    pagers, training = dict(enumerate(view.pagers)), run.manifest.training
    restore_module(run, view, run.files("trunk")[0][1], pagers, partial(setattr, optimizer, "diverged", True))
    optimizer.view = view
    restore_pages(run, pagers, ("state",))
    for pager, steps, saved_pager in zip(optimizer.pagers, optimizer.expert_steps, training["pagers"], strict=True):
        steps.clear()
        for index, values in saved_pager.items():
            layer = pager.layers[int(index)]
            steps |= {(layer.index, e): count for e, count in enumerate(values["steps"]) if count and e in layer.held}
            owned = optimizer.parallel.owned(layer)  # a save adds up the uses of all ranks
            layer.uses = [count if expert in owned else 0 for expert, count in enumerate(values["uses"])]
            pager.cache.train_only(layer.index, values["chosen"])
    saved = {name: tensor for _, tensors in run.files("trunk-state") for name, tensor in tensors.items()}
    optimizer.state.clear()
    trunk = optimizer.trunk()
    for name, count in training["trunk_steps"].items():
        if name not in trunk:
            raise PagemoeError(f"{run.folder} trained {name}, which is frozen in this model")
        if optimizer.share.steps(trunk[name]):
            state = optimizer.trunk_state(trunk[name])
            state["step"] = count
            for key in state.keys() - {"step"}:
                check_match(run, f"{name}.{key}", saved.get(f"{name}.{key}"), state[key])
                copy_rows(state[key], saved[f"{name}.{key}"])
    _restore_random_state(saved, optimizer.parallel.data_rank, optimizer.device)
    optimizer.diverged = False


def _restore_random_state(saved: Mapping[str, StoredTensor], data_rank: int, device: torch.device) -> None:
    cpu, cuda = (saved.get(random_state_name(data_rank, kind)) for kind in ("cpu", "cuda"))
    if cpu is None:  # the run had fewer ranks
        torch.manual_seed(derive_seed(saved[random_state_name(0, "cpu")][...].numpy().tobytes().hex(), data_rank))
        return
    torch.set_rng_state(cpu[...])
    if cuda is not None and device.type == "cuda":
        torch.cuda.set_rng_state(cuda[...], device)
