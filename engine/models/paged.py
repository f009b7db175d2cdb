"""A transformers model whose experts are paged, as the layers below the loader know it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.folder import TOKENIZER_FILES, Checkpoint
from pagemoe.experts.module import experts_in
from pagemoe.experts.pager import ExpertPager
from pagemoe.models.peft_adapter import PeftAdapter
from pagemoe.models.recompute import checkpointed_layer
from pagemoe.options import LoraConfig

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Stock
else:
    Stock = object  # the loader mixes this in before the family's own class


@dataclass(kw_only=True)
class Provenance:
    """Where a built model came from."""

    checkpoint: Checkpoint
    hub_id: str | None
    dtype: torch.dtype
    lora: LoraConfig | None
    adapter: PeftAdapter | None = None
    identity: dict[str, Any] | None = None  # of the checkpoint's files, once known
    run_folder: Path | None = None
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)  # of one that it was trained with, by name
    peft_configs: list[Any] = field(default_factory=list)  # of the adapters that PEFT itself has put in
    # Each trunk tensor's version counter as the checkpoint gave it. A save keeps those that have moved on.
    pristine: dict[str, int] = field(default_factory=dict)

    @property
    def adapter_checksum(self) -> str | None:
        return self.adapter.source.checksum if self.adapter else None

    def small_files(self) -> dict[str, bytes]:
        files = self.checkpoint.small_files()
        files = self.adapter.source.over(files) if self.adapter else files
        stale = TOKENIZER_FILES if self.tokenizer_files else ()
        return {name: content for name, content in files.items() if name not in stale} | self.tokenizer_files


class PagedModel(Stock):
    pager: ExpertPager
    provenance: Provenance

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """The trunk's, as in the stock model. Only other modules list those that flag gradients."""
        flags = {id(flag.parameter) for flag in self.pager.cache.gradients.flags.values()}
        return (item for item in super().named_parameters(*args, **kwargs) if id(item[1]) not in flags)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.pager.cache.gradients.clear()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for module in experts_in(self):
            module.anchor.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """On by default, and always non-reentrant: the reentrant form loses the balance loss's gradient."""
        internals.set_checkpointing(self, partial(checkpointed_layer, self.pager, experts_in(self)[0].anchor))


def paged_models_in(module: nn.Module) -> list[PagedModel]:
    return [inner for inner in module.modules() if isinstance(inner, PagedModel)]
