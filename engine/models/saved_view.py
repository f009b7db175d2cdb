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
        found = [] if whole else paged_models_in(module)
        if len(found) > 1:  # a frozen teacher or reference is one of the wrapper's own parts
            found = [m for m in found if any(t.requires_grad for t in (*m.parameters(), experts_in(m)[0].anchor))]
        self.built = found[0] if len(found) == 1 else None

    def named(self, tensors: Mapping[str, Named]) -> dict[str, Named]:
        """Some of the module's tensors, under the names that a run gives them."""
        if self.built is None or self.built is self.module:
            return dict(tensors)
        own = {id(tensor): name for name, tensor in _tensors_of(self.built).items()}
        return {own.get(id(tensor), WRAPPER + name): tensor for name, tensor in tensors.items()}

    def tensors(self) -> dict[str, Tensor]:
        return self.named(_tensors_of(self.module))

    def is_pristine(self, name: str, tensor: Tensor) -> bool:
        """Whether the checkpoint holds its present value."""
        return self.built is not None and self.built.provenance.pristine.get(name) == version_of(tensor)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The trunk's parameters and persistent buffers, each once."""
    buffers = {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    }
    return {**trunk_parameters(model), **buffers}
