"""Which of the trunk's modules `--int8-trunk` quantises."""

from torch import nn
from transformers import PreTrainedModel

from pagemoe.models.lora import LoraLinear
from pagemoe.models.quantised_trunk import QuantisedWeight
from pagemoe.quant.codes import GROUP

# Projections that every family calls as modules. Some read the weights of the others directly. Routers, and the small
# projections that set a recurrence's decay and step, keep their type: they are few bytes, and errors there compound.
_PROJECTIONS = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "output_gate"),  # attention
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),  # latent attention
    *("in_proj_qkv", "in_proj_z", "in_proj_qkvz", "in_proj", "out_proj"),  # delta nets, Mamba, short convolutions
    *("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "input_linear", "output_linear"),  # dense MLPs
    *("fc1_latent_proj", "fc2_latent_proj"),  # around latent experts
}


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
        and (module in ends or name.rpartition(".")[2] in _PROJECTIONS)
        and module.weight.shape[1] % GROUP == 0
    ]
