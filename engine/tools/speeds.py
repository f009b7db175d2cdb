"""How fast a model that is not loaded would decode, read a prompt and train. docs/memory.md gives the method."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import closing
from functools import cached_property

import torch
from torch import Tensor

from pagemoe.decode.estimate import DecodeEstimate
from pagemoe.experts.layer import ExpertLayer
from pagemoe.loader.build import ModelLoader
from pagemoe.memory.plan import Plan
from pagemoe.options import Recipe
from pagemoe.quant.formats import Format
from pagemoe.tools import rates
from pagemoe.tools.sample_experts import SampleExperts
from pagemoe.tools.sample_trunk import SampleTrunk
from pagemoe.training.cost import DiskCost

PROMPT_TOKENS, DECODING_CONTEXT = 512, 128
# A reply keeps returning to the same experts: its share of misses is about this power of the share that is absent.
_LOCALITY = 1.85
_HIDDEN_SHARE = 0.4  # of a token's computing or its reading, whichever is shorter, that goes on during the other


def _absent_share(plan: Plan) -> float:
    """Of the experts, that are in neither slots nor the pinned cache."""
    return 1 - min(1, max(plan.slots["weights"], plan.frames.get("weights", 0)) / plan.pools["weights"].count)


class Speeds:
    """Each figure measures what it needs when it is asked for."""

    def __init__(self, loader: ModelLoader, disk: DecodeEstimate) -> None:
        self._loader, self._disk, self._trunk = loader, disk, loader.planner.trunk
        self._layers = loader.pager.local_layers()
        self._like = torch.empty(0, dtype=loader.dtype, device=loader.device)
        self._expert_bytes = sum(layer.count * layer.layout.nbytes for layer in self._layers)

    @cached_property
    def memory_bytes_s(self) -> float:
        return rates.stream_rate(None, self._trunk.nbytes + self._expert_bytes, self._like)

    @cached_property
    def matmul_flops_s(self) -> float:
        return rates.product_rate(PROMPT_TOKENS, self._trunk.hidden, self._like)

    def decode_tok_s(self, plan: Plan) -> float:
        """Of one sequence, early in its context."""
        read = self._bytes_for_a_token()
        seconds = read.pop(None) / self.memory_bytes_s
        seconds += sum(n / rates.stream_rate(format, self._expert_bytes, self._like) for format, n in read.items())
        chosen = len(self._layers) * self._trunk.top_k * plan.pools["weights"].nbytes
        missed = min(self._disk.bytes_per_token, chosen * _absent_share(plan) ** _LOCALITY)
        shorter, longer = sorted((seconds + self._link_seconds(plan, chosen), missed / self._disk.disk_bytes_s))
        return 1 / (longer + (1 - _HIDDEN_SHARE) * shorter)

    def prefill_tok_s(self, plan: Plan) -> float:
        computing = self._sample_trunk.prefill(PROMPT_TOKENS)
        computing += sum(count * experts.forward(PROMPT_TOKENS) for experts, count in self._sample_experts())
        return PROMPT_TOKENS / self._overlapped(computing, self._paging_seconds(plan, PROMPT_TOKENS))

    def train_step_seconds(self, plan: Plan, recipe: Recipe, cost: DiskCost) -> float:
        assert plan.workload.training is not None
        tokens, gradients = recipe.micro_batch_size * recipe.seq_len, plan.pools["gradients"]
        trained = gradients.count * gradients.nbytes + plan.workload.training.trunk_gradient_bytes
        kept = plan.kept_layers / (plan.together * self._trunk.layers)
        trunk = self._sample_trunk.training(recipe.micro_batch_size, recipe.seq_len, kept)
        computing, share = recipe.grad_accum * trunk.seconds, gradients.count / plan.pools["weights"].count
        for experts, count in self._sample_experts():
            passes = trunk.expert_forwards * experts.forward(tokens) + experts.backward(tokens, share)
            updating = trained / len(self._layers) / experts.update_rate(recipe.train_config())
            computing += count * (recipe.grad_accum * passes + updating)
        # Experts are read going forward and going back. What spills is written, and then read again.
        reading = 2 * plan.rounds(recipe.grad_accum) * self._paging_seconds(plan, tokens)
        return self._overlapped(computing, reading + 2 * cost.per_step / self._disk.disk_bytes_s)

    @cached_property
    def _sample_trunk(self) -> SampleTrunk:
        return SampleTrunk(self._loader, self._like)

    def _sample_experts(self) -> Iterator[tuple[SampleExperts, int]]:
        """For each kind of layer, with how many there are."""
        kinds: dict[Hashable, list[ExpertLayer]] = {}
        for layer in self._layers:
            kinds.setdefault((layer.count, layer.maths.formats, *layer.layout.specs.values()), []).append(layer)
        for layers in kinds.values():
            with closing(SampleExperts(layers[0], self._trunk.top_k, self._like)) as experts:
                yield experts, len(layers)

    def _bytes_for_a_token(self) -> Counter[Format | None]:
        read = Counter[Format | None]({None: self._trunk.cache_bytes(DECODING_CONTEXT)})
        for name, module in self._loader.skeleton.named_modules():
            weight, matrix = getattr(module, "weight", None), self._loader.quantised.get(name)
            if isinstance(weight, Tensor) and not isinstance(module, torch.nn.Embedding):
                read[matrix.format if matrix else None] += matrix.nbytes if matrix else weight.nbytes
        for layer in self._layers:
            for name in layer.maths.projections:
                format, specs = layer.maths.format_of(name), layer.layout.specs
                sizes = (specs[name + suffix].nbytes for suffix in (format.suffixes if format else ("",)))
                read[format] += self._trunk.top_k * sum(sizes)
        return read

    def _overlapped(self, computing: float, paging: float) -> float:
        """Experts are read a layer ahead, which hides the shorter of the two in all layers but one."""
        return max(computing, paging) + min(computing, paging) / len(self._layers)

    def _paging_seconds(self, plan: Plan, tokens: int) -> float:
        """Of one pass through all layers, if routing is even."""
        unused = (1 - min(1, self._trunk.top_k / self._layers[0].count)) ** tokens
        used = self._expert_bytes * (1 - unused)
        return max(used * _absent_share(plan) / self._disk.disk_bytes_s, self._link_seconds(plan, used))

    def _link_seconds(self, plan: Plan, nbytes: float) -> float:
        pages = plan.pools["weights"]
        if self._like.is_cpu or plan.slots["weights"] >= pages.count:
            return 0.0
        return nbytes * (1 - plan.slots["weights"] / pages.count) / rates.link_rate(pages.nbytes, self._like.device)
