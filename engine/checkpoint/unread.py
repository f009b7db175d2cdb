"""A checkpoint of which only the config is here: enough to plan for it."""

from pathlib import Path

from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.expert_layout import decoder_layer_of
from pagemoe.checkpoint.folder import Checkpoint
from pagemoe.checkpoint.stored import StoredLayer, StoredModel, page_specs
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout


class ConfigOnly(Checkpoint):
    """Every expert is taken to be in the declared format, and the trunk to be dense."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, {})

    def stored(self, skeleton: PreTrainedModel, *, in_phase: bool) -> StoredModel:
        layers = []
        for name, module in internals.stock_experts(skeleton).items():
            dense = {key: Spec(tuple(p.shape[1:]), p.dtype) for key, p in module.named_parameters(recurse=False)}
            usual = self.format.usual if self.format else None
            format = self.store.formats.get(name) if self.store else usual
            pages = LayerPages(PageLayout(page_specs(dense, format, module.is_transposed)), len(module.down_proj))
            layers.append(StoredLayer(name, decoder_layer_of(name), pages, format))
        return StoredModel(layers, {})
