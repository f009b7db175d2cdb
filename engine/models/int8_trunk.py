"""An int8 trunk, for inference. A module's `weight` is left with no rows, so that using it directly fails loudly."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pagemoe.kernels.matrix import Matrix
from pagemoe.models.lora import LoraLinear
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import SCALES, Int8

# Projections that every family calls as modules. Some read the weights of the others directly. Routers, and the small
# projections that set a recurrence's decay and step, keep their type: they are few bytes, and errors there compound.
_PROJECTIONS = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "output_gate"),  # attention
    *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),  # latent attention
    *("in_proj_qkv", "in_proj_z", "in_proj_qkvz", "in_proj", "out_proj"),  # delta nets, Mamba, short convolutions
    *("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "input_linear", "output_linear"),  # dense MLPs
    *("fc1_latent_proj", "fc2_latent_proj"),  # around latent experts
}


class _Int8Weight(nn.Module):
    weight_int8: Tensor
    weight_scale_bits: Tensor  # fp32 seen as int32, which a change of the model's dtype leaves alone

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.weight_int8, self.weight_scale_bits.view(torch.float32), Int8())


class Int8Linear(_Int8Weight, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        y = self.matrix.apply(rows).to(input.dtype).view(*input.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


class Int8Embedding(_Int8Weight, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        matrix = self.matrix
        assert matrix.scales is not None
        return Int8().dequantise(matrix.data[input], matrix.scales[input]).to(self.weight.dtype)


def quantisable(model: PreTrainedModel) -> list[str]:
    """The names of the modules that an int8 trunk converts."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [embedding, head] if type(embedding) is nn.Embedding else [] if head.weight is embedding.weight else [head]
    return [
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, nn.Embedding, LoraLinear)  # any other subclass has a forward of its own
        and (module in ends or name.rpartition(".")[2] in _PROJECTIONS)
        and module.weight.shape[1] % GROUP == 0
    ]


def convert_modules(model: nn.Module, names: Iterable[str], load: Callable[[str], Tensor]) -> None:
    """Give these modules the int8 weights that `load` reads by key. Tied modules go on sharing one."""
    modules: dict[str, Any] = {name: model.get_submodule(name) for name in names}
    owners: dict[Tensor, list[str]] = {}
    for name, module in modules.items():
        owners.setdefault(module.weight, []).append(name)
    for weight, sharing in owners.items():
        data, scales = load(f"{sharing[0]}.weight"), load(f"{sharing[0]}.weight{SCALES}").view(torch.int32)
        placeholder = nn.Parameter(torch.empty((0, weight.shape[1]), dtype=weight.dtype, device=data.device), False)
        for module in map(modules.__getitem__, sharing):
            module.__class__ = Int8Embedding if isinstance(module, nn.Embedding) else Int8Linear
            module.weight = placeholder
            module.register_buffer("weight_int8", data)
            module.register_buffer("weight_scale_bits", scales)
