"""Tiny models, and the resident references that paged results are held to."""

import copy
import functools
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer
from pagemoe.experts.module import experts_in, trunk_parameters

VOCABULARY, EXPERTS, TOP_K = 260, 8, 2
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 19}
_GROUPED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 19, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _QWEN | {"head_dim": 8},
    "qwen3_next": _QWEN
    | {
        "head_dim": 8,
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "olmoe": {"num_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS, "logits_scaling": 3.0, "tie_word_embeddings": True},
    "deepseek_v3": _GROUPED
    | {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "glm4_moe": _GROUPED | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "head_dim": 8},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8, "sliding_window": 4},
    "nemotron_h": _GROUPED
    | {
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "num_hidden_layers": 4,
        "head_dim": 8,
        "moe_shared_expert_intermediate_size": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
    },
}


def tiny_config(family="qwen3_moe", **changes):
    return transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | changes)


def save_stock(folder, family="qwen3_moe", *, fused=False, dtype=torch.float32, shard="5GB", **changes):
    """A checkpoint written by stock transformers, with no tensor left at a constant that could hide a mistake."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, save_original_format=not fused, max_shard_size=shard)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def load_stock(folder, experts="eager", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=experts, use_kernels=False, **options
    )


def token_batch(seed=0, rows=2, length=9, device="cpu"):
    ids = torch.randint(0, 256, (rows, length), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": ids, "labels": ids}


def paged_gradients(model):
    """Every gradient under its stock name, experts stacked. An expert with none counts as zero."""
    found = {name: p.grad.clone() for name, p in trunk_parameters(model).items() if p.grad is not None}
    for prefix, module in model.named_modules():
        if module in experts_in(model):
            grads = [module.pager.grad(module.layer, expert) for expert in range(module.num_experts)]
            some = next(filter(None, grads), {})
            for name, like in some.items():
                stack = torch.stack([torch.zeros_like(like) if grad is None else grad[name] for grad in grads])
                found[f"{prefix}.{name}".lstrip(".")] = stack
    return found


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def on_cpu(tensors):
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_within(found, expected, tolerance):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


class NaiveExperts(nn.Module):
    """A loop over resident experts, each with parameters of its own. Adapters are used if `stacks` has them."""

    def __init__(self, stacks, activation=None, lora_scale=0.0):
        super().__init__()
        self.stacks = nn.ModuleDict({n: nn.ParameterList(t.detach().clone() for t in s) for n, s in stacks.items()})
        self.activation, self.lora_scale = activation, lora_scale

    def project(self, name, expert, x):
        y = F.linear(x, self.stacks[name][expert])
        if f"{name}_bias" in self.stacks:
            y = y + self.stacks[f"{name}_bias"][expert]
        if f"{name}_lora_A" in self.stacks:
            down, up = self.stacks[f"{name}_lora_A"][expert], self.stacks[f"{name}_lora_B"][expert]
            y = y + self.lora_scale * (x @ down.T @ up.T)
        return y

    def expert(self, expert, x):
        if "proj" in self.stacks:
            return self.project("proj", expert, x)
        if "up_proj" in self.stacks:
            return self.project("down_proj", expert, F.gelu(self.project("up_proj", expert, x)))
        gate, up = self.project("gate_up_proj", expert, x).chunk(2, -1)
        return self.project("down_proj", expert, F.silu(gate) * up)

    def forward(self, hidden, index, weights):
        output = torch.zeros_like(hidden)
        for expert in index[index >= 0].unique().tolist():
            tokens, choices = torch.where(index == expert)
            output = output.index_add(0, tokens, self.expert(expert, hidden[tokens]) * weights[tokens, choices, None])
        return output

    def stacked(self, part=lambda p: p.detach()):
        return {name: torch.stack([part(p) for p in stack]) for name, stack in self.stacks.items()}

    def gradients(self):
        return self.stacked(lambda p: torch.zeros_like(p) if p.grad is None else p.grad)


class NaiveLora(nn.Module):
    def __init__(self, linear, down, up, scale):
        super().__init__()
        self.weight, self.scale = linear.weight, scale
        self.lora_A, self.lora_B = nn.Parameter(down.clone()), nn.Parameter(up.clone())

    def forward(self, x):
        return F.linear(x, self.weight + self.scale * self.lora_B @ self.lora_A)


def resident_copy(folder, paged=None, lora_scale=0.0):
    """The stock model with one parameter set per expert, and the adapters of `paged` if it has any."""
    model = load_stock(folder).train()
    state = copy.deepcopy((paged or model).state_dict())
    for name, module in list(model.named_modules()):
        own = {key.removeprefix(name + "."): value for key, value in state.items() if key.startswith(name + ".")}
        if name.endswith(".experts"):
            model.set_submodule(name, NaiveExperts(own, lora_scale=lora_scale))
        elif "lora_A" in own:
            model.set_submodule(name, NaiveLora(module, own["lora_A"], own["lora_B"], lora_scale))
    return model


def resident_state(model):
    """The state dict of a `resident_copy`, with the names and stacking of a paged model's."""
    state = {name: tensor for name, tensor in model.state_dict().items() if ".stacks." not in name}
    for prefix, module in model.named_modules():
        if isinstance(module, NaiveExperts):
            state |= {f"{prefix}.{name}": stack for name, stack in module.stacked().items()}
    return state


def random_routing(tokens, experts, top_k, width, seed=0, skew=0.0):
    """Inputs that need gradients, and a routing that favours low experts by `skew`."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    scores, index = (random(tokens, experts) - skew * torch.arange(experts)).topk(top_k)
    return random(tokens, width).requires_grad_(), index, scores.softmax(-1).requires_grad_()


def poison_free_slots(pager):
    """Fill with NaN every slot that holds no page."""
    with pager.cache.in_use():
        for pool in pager.cache.pools.values():
            for slot, key in zip(pool.slots, pool.table.key_of, strict=True):
                if key is None:
                    if slot.job is not None:
                        slot.job.result()
                    slot.buffer.fill_(0xFF)
    if pager.cache.planner.device.type == "cuda":
        torch.cuda.synchronize()  # or a fill could land after the upload that follows it


def folder_bytes(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
