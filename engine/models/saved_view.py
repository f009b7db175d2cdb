"""A module as a run sees it. A built model inside a wrapper is saved as it would be alone."""

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

from pagemoe.experts.module import experts_in, pagers_of, trunk_parameters
from pagemoe.models.paged import paged_models_in
from pagemoe.torch_internals import is_persistent, version_of

WRAPPER = "wrapper:"  # before the name of a tensor that belongs to a module around the built model
Named = TypeVar("Named", bound=Tensor)


class SavedView:
    """`built` is the model whose checkpoint the run refers to. Without one, as when `whole`, a run holds everything."""

    def __init__(self, module: nn.Module, *, whole: bool = False) -> None:
        self.module, self.pagers = module, pagers_of(module)
        models = paged_models_in(module)
        teachers = [model for model in models if len(self.pagers) > 1 and _is_frozen(model)]
        self.trained_pagers = [pager for pager in self.pagers if all(pager is not m.pager for m in teachers)]
        found = models if len(models) == 1 else [model for model in models if model not in teachers]
        self.built = found[0] if len(found) == 1 and not whole else None
        self.sourced = [] if self.built is None else models  # of these, a run holds only what has changed

    def named(self, tensors: Mapping[str, Named]) -> dict[str, Named]:
        """Some of the module's tensors, under the names that a run gives them."""
        if self.built is None or self.built is self.module:
            return dict(tensors)
        own = {id(tensor): name for name, tensor in _tensors_of(self.built).items()}
        return {own.get(id(tensor), WRAPPER + name): tensor for name, tensor in tensors.items()}

    def tensors(self) -> dict[str, Tensor]:
        return self.named(_tensors_of(self.module))

    def changed(self) -> set[str]:
        """The names of the tensors whose present values no checkpoint holds."""
        pristine = {
            tensor
            for model in self.sourced
            for name, tensor in _tensors_of(model).items()
            if model.provenance.pristine.get(name) == version_of(tensor)
        }
        return {name for name, tensor in self.tensors().items() if tensor not in pristine}


def _is_frozen(model: nn.Module) -> bool:
    return not any(t.requires_grad for t in (*model.parameters(), *(module.anchor for module in experts_in(model))))


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The trunk's parameters and persistent buffers, each once."""
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    }
    return {**trunk_parameters(model), **buffers}
