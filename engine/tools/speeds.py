"""How fast a model that is not loaded would decode, read a prompt and train. docs/memory.md gives the method."""

from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from pagemoe.decode.estimate import DecodeEstimate
from pagemoe.experts.driver import Arrival
from pagemoe.experts.executors import per_expert
from pagemoe.experts.routing import Routing
from pagemoe.loader.build import ModelLoader
from pagemoe.memory.plan import Plan
from pagemoe.options import Recipe
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Page
from pagemoe.quant.formats import Format
from pagemoe.tools import rates
from pagemoe.training.cost import DiskCost

PROMPT_TOKENS = 512
_MOST_ROWS = 512  # of a measured product. More run no faster
_TOKEN_SECONDS, _LAYER_SECONDS = 5e-4, 5e-5  # of decoding, outside its products
_LAYER_PASS_SECONDS = 2e-3  # of Python, for a pass through a layer's modules
_ACTIVATION_PASSES = 100  # over a token's hidden state in fp32, by a layer's norms, casts, rotations and sums
_UPDATE_PASSES = 4  # over a trained weight's gradient, value and state, by the optimiser


class Speeds:
    """Each figure measures what it needs when it is first asked for."""

    def __init__(self, loader: ModelLoader, disk: DecodeEstimate) -> None:
        self._loader, self._disk, self._trunk = loader, disk, loader.planner.trunk
        self._layers = loader.pager.local_layers()
        self._like = torch.empty(0, dtype=loader.dtype, device=loader.device)
        self._weights, self._bytes = Counter[Format | None](), Counter[Format | None]()  # of the trunk's layers
        skeleton, quantised = loader.skeleton, loader.quantised
        for name, module in skeleton.named_modules():
            weight, matrix = getattr(module, "weight", None), quantised.get(name)
            if not isinstance(weight, Tensor) or weight.dim() != 2 or isinstance(module, torch.nn.Embedding):
                continue
            format = matrix.format if matrix else None
            self._bytes[format] += matrix.nbytes if matrix else weight.nbytes
            if module is skeleton.get_output_embeddings():
                self._head = Counter({format: weight.numel()})
            else:
                self._weights[format] += weight.numel()

    @cached_property
    def memory_bytes_s(self) -> float:
        return rates.stream_rate(None, self._trunk.nbytes + self._expert_bytes, self._like)

    @cached_property
    def matmul_flops_s(self) -> float:
        return rates.product_rate(None, _MOST_ROWS, self._trunk.hidden, self._like)

    def decode_tok_s(self, plan: Plan) -> float:
        """Of one sequence, early in its context."""
        read = self._bytes.copy()
        for layer in self._layers:
            for name in layer.maths.projections:
                format, specs = layer.maths.format_of(name), layer.layout.specs
                sizes = (specs[name + suffix].nbytes for suffix in (format.suffixes if format else ("",)))
                read[format] += self._trunk.top_k * sum(sizes)
        read[None] += self._trunk.cache_bytes(PROMPT_TOKENS // 4)
        seconds = _TOKEN_SECONDS + self._trunk.layers * _LAYER_SECONDS
        for format, nbytes in read.items():
            seconds += nbytes / (rates.stream_rate(format, 4 * nbytes, self._like) if format else self.memory_bytes_s)
        chosen = len(self._layers) * self._trunk.top_k * plan.pools["weights"].nbytes
        return 1 / (seconds + self._disk.bytes_per_token / self._disk.disk_bytes_s + self._link_seconds(plan, chosen))

    def prefill_tok_s(self, plan: Plan) -> float:
        """Of one prompt, whose experts are read while others compute."""
        computing = self._products(self._weights, PROMPT_TOKENS) + self._experts(PROMPT_TOKENS)
        computing += self._between_products(PROMPT_TOKENS, PROMPT_TOKENS)
        return PROMPT_TOKENS / _overlapped(computing, self._paging_seconds(plan, PROMPT_TOKENS))

    def train_step_seconds(self, plan: Plan, recipe: Recipe, cost: DiskCost) -> float:
        """Every layer runs forward, again for its checkpoint, and backward."""
        assert plan.workload.training is not None
        tokens, weights = recipe.micro_batch_size * recipe.seq_len, self._weights + self._head
        pulls = 2 if recipe.trainable == "all" else 1
        one = 2 * self._products(weights, tokens) + pulls * self._products(weights, tokens, backward=True)
        one += 2 * self._experts(tokens) + self._experts(tokens, backward=True)
        one += 4 * self._between_products(tokens, recipe.seq_len)
        one += 10 * 4 * tokens * self._trunk.vocabulary / self.memory_bytes_s  # the loss's passes over the logits
        updating = _UPDATE_PASSES * cost.save / self.memory_bytes_s
        reading = 2 * plan.rounds(recipe.grad_accum) * self._paging_seconds(plan, tokens)
        return _overlapped(recipe.grad_accum * one + updating, reading + 2 * cost.per_step / self._disk.disk_bytes_s)

    @property
    def _expert_bytes(self) -> int:
        return sum(layer.count * layer.layout.nbytes for layer in self._layers)

    def _used_experts(self, tokens: int) -> float:
        """Of one layer, if routing is even."""
        count = self._layers[0].count
        return count * (1 - (1 - min(1, self._trunk.top_k / count)) ** tokens)

    def _paging_seconds(self, plan: Plan, tokens: int) -> float:
        pages = plan.pools["weights"]
        used = self._expert_bytes * self._used_experts(tokens) / self._layers[0].count
        absent = 1 - min(1, max(plan.slots["weights"], plan.frames.get("weights", 0)) / pages.count)
        return max(used * absent / self._disk.disk_bytes_s, self._link_seconds(plan, used))

    def _link_seconds(self, plan: Plan, nbytes: float) -> float:
        pages = plan.pools["weights"]
        if self._like.is_cpu or plan.slots["weights"] >= pages.count:
            return 0.0
        return nbytes * (1 - plan.slots["weights"] / pages.count) / rates.link_rate(pages.nbytes, self._like.device)

    def _products(self, weights: Counter[Format | None], tokens: int, *, backward: bool = False) -> float:
        rows, width = min(tokens, _MOST_ROWS), self._trunk.hidden
        return sum(
            2 * tokens * count / rates.product_rate(format, rows, width, self._like, backward=backward)
            for format, count in weights.items()
        )

    def _between_products(self, tokens: int, length: int) -> float:
        """Attention and the steps that touch each value once."""
        attention = 2 * tokens * length * self._trunk.hidden / self.matmul_flops_s
        touching = _ACTIVATION_PASSES * 4 * tokens * self._trunk.hidden / self.memory_bytes_s
        return self._trunk.layers * (attention + touching + _LAYER_PASS_SECONDS)

    def _experts(self, tokens: int, *, backward: bool = False) -> float:
        """One token's worth of experts is timed, each with its share of the tokens, and stands for all."""
        layer, top_k, used = self._layers[0], min(self._trunk.top_k, self._layers[0].count), self._used_experts(tokens)
        load = max(2, round(tokens * top_k / used))
        rows, device, cache = min(load, _MOST_ROWS), self._like.device, layer.cache
        hidden = rates.random_matrix(None, rows, layer.input_size, self._like).data
        routing = Routing(torch.arange(top_k, device=device).repeat(rows, 1), layer.count)
        weights, trained = hidden.new_full((rows, top_k), 1 / top_k), cache.gradients.pool.layers.get(layer.index)
        sums = (
            {n: hidden.new_zeros(s.shape, dtype=s.dtype) for n, s in trained.layout.specs.items()}
            if backward and trained
            else {}
        )
        gradient = Page((layer.index, 0), sums, True) if sums else None

        def run() -> None:
            executor: per_expert.Forward | per_expert.Backward
            if backward:
                executor = per_expert.Backward(
                    layer.maths, routing, hidden, weights, hidden.new_ones(rows, layer.output_size)
                )
            else:
                executor = per_expert.Forward(layer.maths, routing, hidden, weights, layer.output_size)
            executor.add_wave([Arrival(expert, self._page, gradient, 0) for expert in range(top_k)])
            executor.finish()

        with torch.no_grad():
            each = rates.seconds_of(run, device) / top_k * load / rows
        return len(self._layers) * used * (each + layer.layout.nbytes / self.memory_bytes_s)

    @cached_property
    def _page(self) -> Tensors:
        layer, page = self._layers[0], {}
        for pool in layer.cache.inputs_of(layer.index):
            specs = pool.layers[layer.index].layout.specs
            page |= {name: self._like.new_zeros(spec.shape, dtype=spec.dtype) for name, spec in specs.items()}
        for name in layer.maths.projections:
            format, shape = layer.maths.format_of(name), layer.maths.shape(layer.layout.specs, name)
            if format is None:
                page[name] = rates.random_matrix(None, *page[name].shape, self._like).data
            else:
                tensors = rates.random_matrix(format, *shape, self._like).tensors
                page |= {name + suffix: tensor for suffix, tensor in zip(format.suffixes, tensors, strict=True)}
        return page


def _overlapped(computing: float, paging: float) -> float:
    """Reading ahead hides most of the shorter of the two."""
    return max(computing, paging) + min(computing, paging) / 3
