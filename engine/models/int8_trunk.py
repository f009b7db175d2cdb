"""Which of the trunk's modules `--int8-trunk` quantises."""

from torch import nn
from transformers import PreTrainedModel

from pagemoe.checkpoint.internals import CALLED_PROJECTIONS
from pagemoe.models.lora import LoraLinear
from pagemoe.models.quantised_trunk import QuantisedWeight
from pagemoe.quant.codes import GROUP


def _is_plain(module: nn.Module) -> bool:
    """Gemma's embedding only scales what `nn.Embedding` gives. Any other subclass may read its weight directly."""
    scaled = isinstance(module, nn.Embedding) and type(module).__name__.endswith("ScaledWordEmbedding")
    return scaled or type(module) in (nn.Linear, nn.Embedding, LoraLinear) or isinstance(module, QuantisedWeight)


def quantisable(model: PreTrainedModel) -> list[str]:
    """The names of the modules that an int8 trunk converts."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [embedding, head] if _is_plain(embedding) else [] if head.weight is embedding.weight else [head]
    return [
        name
        for name, module in model.named_modules()
        if _is_plain(module)
        and (module in ends or name.rpartition(".")[2] in CALLED_PROJECTIONS)
        and module.weight.shape[1] % GROUP == 0
    ]
