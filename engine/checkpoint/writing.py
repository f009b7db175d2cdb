"""Writing a standard sharded checkpoint, one expert at a time."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.expert_layout import LayerLayout, decoder_layer_of, locate_experts
from pagemoe.checkpoint.folder import INDEX_FILE, SINGLE_FILE
from pagemoe.checkpoint.template import Template, as_stored
from pagemoe.memory.machine import free_disk
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import sync_folder, write_durably
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import Tensors
from pagemoe.pager.reader import StoredTensor
from pagemoe.pager.writer import TensorWriter
from pagemoe.units import format_size

SHARD_BYTES = 5_000_000_000
Progress = Callable[[int, int], None]  # done, total


def check_unused(folder: Path) -> None:
    held = max((path.name for path in folder.iterdir()), default=None) if folder.is_dir() else None
    if held or (folder.exists() and not folder.is_dir()):
        # A process that was killed leaves a hidden draft, in a folder that then looks empty.
        sample = f" (it holds {held})" if held else ""
        raise PagemoeError(f"{folder} already exists and is not an empty folder{sample}; choose another or remove it")


def check_room(folder: Path, size: int) -> None:
    if size > (free := free_disk(folder)):
        raise PagemoeError(f"the checkpoint needs {format_size(size)} of disk, but only {format_size(free)} is free")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to fill, whose contents appear in `folder` only once the block has ended well."""
    check_unused(folder)
    folder = folder.resolve()
    existed = folder.exists()  # it may be a mount point or the current directory, which cannot be replaced
    folder.parent.mkdir(parents=True, exist_ok=True)
    outer = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder if existed else folder.parent))
    try:
        draft = outer / "draft"
        draft.mkdir()
        yield draft
        sync_folder(draft)
        if not existed:
            draft.rename(folder)
        else:
            _move_contents(draft, folder)
        sync_folder(folder if existed else folder.parent)
    finally:
        shutil.rmtree(outer, ignore_errors=True)


def check_unused_file(path: Path) -> None:
    if path.exists():
        raise PagemoeError(f"{path} already exists; choose another name or remove it")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A file to write, which appears at `path` only once the block has ended well."""
    check_unused_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent) as outer:
        yield (draft := Path(outer, path.name))
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.rename(path)
    sync_folder(path.parent)


def _move_contents(draft: Path, folder: Path) -> None:
    """All or nothing. Against a crash, the file by which a folder is recognised goes last."""
    paths = sorted(draft.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json"))
    with ExitStack() as undo:
        for path in paths:
            undo.callback(path.rename(folder / path.name).unlink)
        undo.pop_all()


def write_weights(
    folder: Path,
    skeleton: PreTrainedModel,
    trunk: Mapping[str, Tensor],
    experts: Callable[[LayerLayout], Iterable[Tensors]],
    *,
    template: Template | None = None,
    final: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress | None = None,
) -> None:
    """Write the tensors under the template's names and in its layout, and copy its extras.

    `trunk` has the model's own names, and `experts` yields one layer's pages in order. `final` may replace a
    trunk tensor as it is written, so that the replacements need not all exist at once.
    """
    template = template or Template.default(skeleton)
    layers, names = locate_experts(skeleton, template.used), _TrunkNames(skeleton, template)
    trunk = {**trunk, **{n: trunk[to] for n, to in names.tied_copies().items() if n not in trunk}}
    specs = {key: Spec.of(t) for key, t in names.stored({n: t.to("meta") for n, t in trunk.items()}).items()}
    dtype = layers[0].page.specs["down_proj"].dtype
    for name, key in names.plain.items():
        if name in trunk and template.used[key].dtype != trunk[name].dtype:
            specs[key] = Spec(specs[key].shape, template.type_for(key, final(name, trunk[name]), dtype))
    for layer in layers:
        for name, parameter in layer.parameters.items():
            keys = sorted(key for keys in parameter.route.parts for key in keys)
            specs |= {key: Spec(tuple(template.used[key].shape), layer.page.specs[name].dtype) for key in keys}
    specs |= {key: Spec.of(tensor) for key, tensor in template.extras.items()}
    shards = _Shards(folder, specs, shard_bytes, progress)
    for _, group in groupby(trunk, key=decoder_layer_of):  # a conversion may join tensors, but only within a layer
        for key, tensor in names.stored({n: final(n, trunk[n]) for n in group}).items():
            is_wider = specs[key].dtype.itemsize > tensor.dtype.itemsize
            shards.append(key, as_stored(tensor, template.used[key]) if is_wider else tensor)
    for layer in layers:
        for expert, page in enumerate(experts(layer)):
            for key, part in layer.split(page, expert):
                shards.append(key, part)
    for key, tensor in template.extras.items():
        shards.append(key, tensor if isinstance(tensor, StoredTensor) else tensor[...])
    shards.finish()


def distinct_state(model: PreTrainedModel) -> dict[str, Tensor]:
    """A model's state dict with each tied tensor once, under the name that the others are tied to."""
    state, tied = model.state_dict(), model.all_tied_weights_keys
    return {k: v for k, v in state.items() if not (k in tied and v.data_ptr() == state[tied[k]].data_ptr())}


class _TrunkNames:
    """From the model's names for the trunk to a template's."""

    def __init__(self, skeleton: PreTrainedModel, template: Template) -> None:
        self._skeleton, self._converted = skeleton, dict[internals.Place, list[str]]()
        self.plain: dict[str, str] = {}  # the tensors that are only renamed
        for key, place in internals.places_of(skeleton, template.used).items():
            if place.pattern is None:
                self.plain[place.name] = key
            else:
                self._converted.setdefault(place, []).append(key)

    def tied_copies(self) -> dict[str, str]:
        """The tied tensors that the template holds a second time, with what they are tied to."""
        return {name: to for name, to in self._skeleton.all_tied_weights_keys.items() if name in self.plain}

    def stored(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = {self.plain[name]: tensor for name, tensor in state.items() if name in self.plain}
        if rest := {name: tensor for name, tensor in state.items() if name not in self.plain}:
            saved = internals.to_stored_names(self._skeleton, rest)
            waiting = {place: iter(keys) for place, keys in self._converted.items()}
            for key, place in internals.places_of(self._skeleton, saved).items():
                found[next(waiting.get(place, iter(())), key)] = saved[key]
        return found


class _Shards:
    def __init__(self, folder: Path, specs: Mapping[str, Spec], limit: int, progress: Progress | None) -> None:
        self._folder, self._progress = folder, progress
        self._done, self._total = 0, sum(spec.nbytes for spec in specs.values())
        check_room(folder, self._total)
        groups: list[dict[str, Spec]] = [{}]
        size = 0
        for key, spec in specs.items():
            if groups[-1] and size + spec.nbytes > limit:
                groups.append({})
                size = 0
            groups[-1][key] = spec
            size += spec.nbytes
        names = [f"model-{i + 1:05d}-of-{len(groups):05d}.safetensors" for i in range(len(groups))]
        self._groups = dict(zip(names if len(groups) > 1 else [SINGLE_FILE], groups, strict=True))
        self._homes = {key: name for name, group in self._groups.items() for key in group}
        self._open: dict[str, TensorWriter] = {}

    def append(self, key: str, rows: Tensor | StoredTensor) -> None:
        name = self._homes[key]
        if name not in self._open:
            self._open[name] = TensorWriter(self._folder / name, self._groups[name], checksums=False)
        self._open[name].append(key, rows)
        if self._open[name].complete:
            self._open.pop(name).finish()
        self._done += math.prod(rows.shape) * self._groups[name][key].dtype.itemsize
        if self._progress:
            self._progress(self._done, self._total)

    def finish(self) -> None:
        assert not self._open and self._done == self._total
        if len(self._groups) > 1:
            index = {"metadata": {"total_size": self._total}, "weight_map": self._homes}
            write_durably(self._folder / INDEX_FILE, (json.dumps(index, indent=2) + "\n").encode())
