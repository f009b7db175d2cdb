"""Putting a save back into a model. Pages stay in the run's files until they are needed."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pagemoe.checkpoint.identity import check_identity
from pagemoe.checkpoint.run import Run
from pagemoe.checkpoint.towers import towers_of
from pagemoe.experts.pager import ExpertPager
from pagemoe.models.paged import PagedModel
from pagemoe.models.saved_view import WRAPPER, SavedView
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.layout import Key
from pagemoe.pager.origins import Assembly, StoredPage
from pagemoe.pager.pool import Pool
from pagemoe.pager.reader import StoredTensor
from pagemoe.pager.spill_file import copy_rows

Pagers = Mapping[int, ExpertPager]  # by their numbers in a run
END_TOKENS = "end_tokens"  # in a run's notes
MODEL_PAGES = ("weights", "adapters")


def restore_source(run: Run, model: PagedModel) -> None:
    """For a model that has just been built from the run's checkpoint."""
    saved = {name: tensor for name, tensor in run.files("trunk")[0][1].items() if not name.startswith(WRAPPER)}
    pagers = _as_built(run, model.pager)
    other_experts = any(record.experts and record.pager not in pagers for record in run.manifest.files.values())
    if other_experts or len(saved) < len(run.files("trunk")[0][1]):
        message = f"{run.folder} also holds weights of a module around this model; Trainer.load restores those"
        warnings.warn(message, stacklevel=4)
    restore_module(run, SavedView(model), saved, pagers, lambda: None)
    add_end_tokens(model, run.manifest.training["notes"].get(END_TOKENS, []))


def add_end_tokens(model: PagedModel, tokens: list[int]) -> None:
    """A base model that is tuned on chats learns to close its turn with a token that its config does not stop at."""
    own = model.generation_config.eos_token_id
    own = own if isinstance(own, list) else [] if own is None else [own]
    if new := [token for token in tokens if token not in own]:
        model.generation_config.eos_token_id = own + new


def restore_experts(run: Run, pager: ExpertPager) -> None:
    """The experts alone, for a process that has no trunk."""
    restore_pages(run, _as_built(run, pager), MODEL_PAGES)


def restore_pages(run: Run, pagers: Pagers, kinds: tuple[str, ...]) -> None:
    """Everything is checked before anything changes."""
    found = list(_saved_pages(run, pagers, kinds))
    for pager in pagers.values():
        for kind in kinds:
            pager.cache.pools[kind].clear()
    for pool, key, page in found:
        pool.redirect(key, page)


def follow_save(run: Run, pagers: Pagers, kinds: tuple[str, ...]) -> None:
    """Read pages from the save that was just made of them. An older file frees no space while it is open."""
    for pool, key, page in _saved_pages(run, pagers, kinds):
        pool.store.redirect(key, page)


def _as_built(run: Run, pager: ExpertPager) -> Pagers:
    return {run.manifest.training.get("built_pager", 0): pager}


def restore_module(
    run: Run, view: SavedView, saved: Mapping[str, StoredTensor], pagers: Pagers, on_change: Callable[[], None]
) -> None:
    """Refuses a run that does not match before it calls `on_change`. Damage shows only afterwards."""
    if view.built is not None and (source := run.manifest.source) is not None:
        origin = view.built.provenance
        origin.identity = check_identity(origin.checkpoint, source.files, origin.identity or source.files)
    targets, towers = view.tensors(), towers_of(view.built) if view.built else ()
    saved = {name: tensor for name, tensor in saved.items() if not name.startswith(towers)}  # older runs copied them
    for name in saved.keys() | {name for name in view.changed() if view.built is None or name.startswith(WRAPPER)}:
        check_match(run, name, saved.get(name), targets.get(name))
    restore_pages(run, pagers, MODEL_PAGES)
    on_change()
    for name, stored in saved.items():
        copy_rows(targets[name].detach(), stored)
    for pager in pagers.values():
        for layer in pager.layers.values():
            layer.version += 1


def _saved_pages(run: Run, pagers: Pagers, kinds: tuple[str, ...]) -> Iterator[tuple[Pool, Key, StoredPage]]:
    """Those that this rank holds."""
    for record, tensors in (file for kind in kinds for file in run.files(kind) if file[0].pager in pagers):
        cache, kind, layer = pagers[record.pager].cache, record.kind, record.layer
        pages = cache.pools[kind].layers.get(layer)
        if pages is None or max(record.experts) >= pages.count:
            raise PagemoeError(f"{run.folder} has {kind} for experts of layer {layer} that this model lacks")
        for expert in (expert for expert in record.experts if expert in cache.held[layer]):
            yield cache.pools[kind], (layer, expert), _page(run, tensors, expert, pages.layout.specs)


def _page(run: Run, tensors: Mapping[str, StoredTensor], expert: int, specs: Mapping[str, Any]) -> StoredPage:
    for name, spec in specs.items():
        check_match(run, f"expert {expert}'s {name}", tensors.get(f"{expert}.{name}"), spec)
    return StoredPage({name: Assembly((tensors[f"{expert}.{name}"],)) for name in specs})


def check_match(run: Run, name: str, saved: Any, wanted: Any) -> None:
    shapes = ["absent" if tensor is None else str(list(tensor.shape)) for tensor in (saved, wanted)]
    if shapes[0] != shapes[1]:
        raise PagemoeError(f"{name} is {shapes[0]} in {run.folder}, but {shapes[1]} in this model")
