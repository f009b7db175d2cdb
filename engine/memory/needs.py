"""The inputs of a plan: how large the model is, what it will be asked to do, and what the user allows."""

from collections.abc import Callable
from dataclasses import dataclass

from pagemoe.pager.header import Spec

DEFAULT_CONTEXT = 2048
SPARE_POSITIONS = 128  # that a GPU adds to a sequence's KV cache at a time
LOSS_CHUNK_ELEMENTS = 1 << 23  # logits that exist at once
UPDATE_BLOCK_ELEMENTS = 1 << 20  # weights that an optimiser widens at once
OFFLOADS_IN_FLIGHT = 2  # checkpointed activations on their way to the host

StateSpecs = Callable[[Spec], dict[str, Spec]]  # an optimiser's state for one tensor


@dataclass(frozen=True, kw_only=True)
class Budget:
    """None means: whatever is free."""

    resident: int | str | None = None
    device_memory: int | None = None
    host_memory: int | None = None


@dataclass(frozen=True, kw_only=True)
class Training:
    trunk: tuple[Spec, ...] = ()  # the trunk's trainable tensors
    state: StateSpecs | None = None
    step_in_backward: bool = False
    # Where ranks shard the trunk: the tensors whose gradients this one keeps, and those whose state it holds.
    kept: tuple[Spec, ...] | None = None
    stepped: tuple[Spec, ...] | None = None

    @property
    def trunk_gradient_bytes(self) -> int:
        return sum(spec.nbytes for spec in (self.trunk if self.kept is None else self.kept))

    @property
    def trunk_state_bytes(self) -> int:
        return sum(map(self.state_bytes, self.trunk if self.stepped is None else self.stepped))

    def state_bytes(self, spec: Spec) -> int:
        return sum(part.nbytes for part in self.state(spec).values()) if self.state else 0


@dataclass(frozen=True, kw_only=True)
class Workload:
    tokens: int = 0  # in one forward pass
    context: int = 0  # tokens in the KV cache
    scoring: bool = False  # passes compute a loss
    training: Training | None = None
    micro_batches: int = 1  # that may be interleaved
    offload: bool = False  # checkpointed activations are kept on the host. It means nothing on a CPU


@dataclass(frozen=True, kw_only=True)
class Trunk:
    """The dense part of a model. All zero for experts in a user's own module, whose size is unknown."""

    nbytes: int = 0
    layers: int = 0
    hidden: int = 0
    widest: int = 0  # the most values per token that one projection in a layer gives
    vocabulary: int = 0
    top_k: int = 0
    itemsize: int = 0
    cache_per_token: int = 0
    score_heads: int = 0  # attention heads, where attention builds its whole score matrix
    tied: bool = False  # the head's weight is the embedding

    def layer_bytes(self, tokens: int) -> int:
        return 4 * tokens * ((self.top_k + 6) * self.hidden + 4 * self.widest)

    def checkpoint_bytes(self, tokens: int) -> int:
        """One layer's input."""
        return tokens * self.hidden * self.itemsize

    def waiting_bytes(self, workload: Workload, experts: int) -> int:
        """What a micro-batch holds between layers, while the others go through one. A layer has `experts`."""
        assert workload.training is not None
        routing = self.layers * workload.tokens * (16 * self.top_k + 12 * experts)  # choices, and the routers' losses
        mask = workload.tokens * min(workload.tokens, 2 * DEFAULT_CONTEXT) * self.itemsize
        # The head's gradient waits for the embedding's.
        head = max((spec.nbytes for spec in workload.training.trunk), default=0) if self.tied else 0
        return self._checkpoints(workload) + routing + mask + head

    def _checkpoints(self, workload: Workload) -> int:
        kept = min(self.layers, OFFLOADS_IN_FLIGHT + 1) if workload.offload else self.layers
        return (kept + 2) * self.checkpoint_bytes(workload.tokens)

    def working_bytes(self, workload: Workload) -> int:
        """An upper estimate of what one pass needs besides weights, gradients and the KV cache."""
        tokens = workload.tokens
        layer = self.layer_bytes(tokens)
        scores = 12 * self.score_heads * tokens * min(tokens, 2 * DEFAULT_CONTEXT)
        loss = 20 * min(tokens * self.vocabulary, LOSS_CHUNK_ELEMENTS)
        if workload.training is None:
            return layer + scores + (loss if workload.scoring else 16 * self.vocabulary)
        # A large tensor's gradient exists up to three times while autograd sums its parts.
        largest = max((spec.nbytes for spec in workload.training.trunk), default=0)
        update = min(32 * UPDATE_BLOCK_ELEMENTS, 8 * self.nbytes)
        return self._checkpoints(workload) + 3 * layer + scores + loss + 3 * largest + update
