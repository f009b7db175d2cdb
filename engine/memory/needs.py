"""The inputs of a plan: how large the model is, what it will be asked to do, and what the user allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pagemoe.pager.header import Spec

DEFAULT_CONTEXT = 2048
SPARE_POSITIONS = 128  # that a GPU adds to a sequence's KV cache at a time
BATCH_SPARE_POSITIONS = 64  # the same on a CPU, in a batch
GRAPH_SEQUENCES = 16  # the largest batch of a CUDA graph
GRAPH_CHECK_TOKENS = 37  # in each made-up cache that a new graph is tried on: more than one block of positions
PASS_TOKENS = 8192  # of a prompt, that go through the layers together and so share each read of an expert
SHORT_PASS_TOKENS = 512  # the same, in a model that makes whole matrices of scores
SCAN_TOKENS = 512  # that a recurrent layer takes at once, except in training
QUERY_BLOCK = 768  # queries that attend at once under a mask. The CPU's kernel is slower on fewer
NARROW_BLOCK = 256  # the same where few keys are in sight or scores are made; and the least that is ever cut off
KEPT_MASK_KEYS = 4096  # a block that sees more is recomputed in backward, so that its mask need not be kept
LOSS_CHUNK_ELEMENTS = 1 << 23  # logits that exist at once
LOSS_COLUMNS = 4096  # of the vocabulary, whose share of the head's gradient is summed in fp32 at once
UPDATE_BLOCK_ELEMENTS = 1 << 20  # weights that an optimiser widens at once
UPDATE_BAND_ROWS = 64  # of a matrix, for which Adafactor on a GPU keeps an fp32 sum of each column
OFFLOADS_IN_FLIGHT = 2  # checkpointed activations on their way to the host

StateSpecs = Callable[[Spec], dict[str, Spec]]  # an optimiser's state for one tensor


def lone_spare_positions(length: int) -> int:
    """That a CPU adds at a time to the KV cache of a lone sequence. A window's `length` counts as 0."""
    return max(256, length // 8)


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
    rows: int = 1  # of that pass's batch
    context: int = 0  # tokens in the KV cache
    sequences: int = 1  # that share those, each with a window or a recurrent state of its own
    snapshots: int = 0  # further copies of those
    longest: int | None = None  # the most of those tokens that one pass attends to, if not all
    chunked: bool = False  # `tokens` is a prompt, which may take several passes
    scoring: bool = False  # passes compute a loss
    training: Training | None = None
    micro_batches: int = 1  # that may be interleaved
    offload: bool = False  # checkpointed activations are kept on the host. It means nothing on a CPU

    @classmethod
    def generating(cls, prompt: int, context: int) -> "Workload":
        return cls(tokens=prompt, context=context, chunked=True)


@dataclass(frozen=True, kw_only=True)
class LayerState:
    """The bytes that one layer keeps of a sequence."""

    per_token: int = 0
    window: int = 0  # the most tokens that it keeps, if it forgets older ones
    fixed: int = 0
    is_recurrent: bool = False  # that fixed state is all

    @property
    def forgets(self) -> bool:
        """Whether an earlier length takes a snapshot, since it cannot be cut from a later one."""
        return bool(self.window or self.fixed)

    def nbytes(self, tokens: int, sequences: int = 1) -> int:
        return sequences * self.fixed + self.per_token * min(tokens, sequences * self.window or tokens)

    def spare_bytes(self, longest: int, sequences: int) -> int:
        """The rows that the CPU's decoder holds ready. It has either a lone sequence or a batch."""
        alone = lone_spare_positions(0 if self.window else longest)
        return self.per_token * max(alone, sequences * BATCH_SPARE_POSITIONS)


@dataclass(frozen=True, kw_only=True)
class Mixing:
    """The bytes that attention or a recurrence takes while it runs, in the layer where that is most."""

    attention: int = 0  # for each token of the pass
    context: int = 0  # for each token already in the cache: copies of keys, and latent ones expanded
    scan: int = 0  # for each token of a chunk
    recorded: int = 0  # for each token, if nothing were freed before backward

    def widened(self) -> "Mixing":
        """Where every product is made from fp32 copies. Those are not kept for backward."""
        return replace(self, attention=2 * self.attention, context=2 * self.context, scan=2 * self.scan)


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
    states: tuple[LayerState, ...] = ()
    mixing: Mixing = Mixing()
    feed_forward: int = 0  # bytes that a token takes in experts or a dense block, where that is known
    score_heads: int = 0  # attention heads, where attention builds its whole score matrix
    tied: bool = False  # the head's weight is the embedding

    @property
    def pass_tokens(self) -> int:
        return SHORT_PASS_TOKENS if self.score_heads else PASS_TOKENS

    def in_passes(self, workload: Workload) -> Workload:
        tokens = min(workload.tokens, self.pass_tokens) if workload.chunked else workload.tokens
        return replace(workload, tokens=tokens, chunked=False)

    @property
    def cache_per_token(self) -> int:
        """What each further token adds, once every window is full."""
        return sum(state.per_token for state in self.states if not state.window)

    @property
    def forgets(self) -> bool:
        return any(state.forgets for state in self.states)

    def spare_bytes(self, workload: Workload) -> int:
        longest = workload.longest or workload.context // workload.sequences
        return sum(state.spare_bytes(longest, workload.sequences) for state in self.states)

    def graph_bytes(self, workload: Workload) -> int:
        """The cache's spare rows, what passes between graphs, and a recurrent module's copies of its state."""
        spare = sum(state.per_token for state in self.states) * SPARE_POSITIONS * workload.sequences
        batch = min(workload.sequences, GRAPH_SEQUENCES)
        checks = 3 * self.cache_bytes(batch * (GRAPH_CHECK_TOKENS + SPARE_POSITIONS), batch)
        copies = 6 * batch * max((state.fixed for state in self.states), default=0)
        return spare + checks + copies + GRAPH_SEQUENCES * (16 * self.layers * self.hidden + 4 * self.vocabulary)

    def cache_bytes(self, tokens: int, sequences: int = 1) -> int:
        """The most that this many tokens take, however they are divided."""
        return sum(state.nbytes(tokens, sequences) for state in self.states) if tokens else 0

    def snapshot_bytes(self, tokens: int) -> int:
        """Of the windows and recurrent states of one sequence."""
        return sum(state.nbytes(tokens) if state.window else state.fixed for state in self.states)

    def layer_bytes(self, tokens: int) -> int:
        return 4 * tokens * ((self.top_k + 6) * self.hidden + 4 * self.widest)

    def _inferring_bytes(self, workload: Workload) -> int:
        """One layer's, with no gradients. A quarter is added for what the allocator cannot reuse."""
        tokens, mixing = workload.tokens, self.mixing
        earlier = max(0, (workload.longest or workload.context) - tokens)
        attending = tokens * mixing.attention + earlier * mixing.context
        keys = (tokens + earlier) * any(state.per_token for state in self.states)
        masks = min(tokens, QUERY_BLOCK) * keys * (2 + self.itemsize)
        scanning = min(tokens, max(SCAN_TOKENS, workload.rows * NARROW_BLOCK)) * mixing.scan
        feeding = tokens * self.feed_forward or self.layer_bytes(tokens)
        stream = tokens * self.hidden * (4 * self.itemsize + 4)
        return (stream + max(attending + masks, scanning, feeding)) * 5 // 4

    def checkpoint_bytes(self, tokens: int) -> int:
        """One layer's input."""
        return tokens * self.hidden * self.itemsize

    def kept_bytes(self, tokens: int) -> int:
        """An upper estimate of what a layer that is not recomputed holds for backward."""
        return self.layer_bytes(tokens) + tokens * (self.mixing.recorded + min(tokens, KEPT_MASK_KEYS) * 4)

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
        keys = max(min(tokens, 2 * DEFAULT_CONTEXT), workload.longest or workload.context)
        scores = 12 * self.score_heads * tokens * keys
        loss = 20 * min(tokens * self.vocabulary, LOSS_CHUNK_ELEMENTS)
        if tokens * self.vocabulary > LOSS_CHUNK_ELEMENTS:
            loss = 10 * LOSS_CHUNK_ELEMENTS + 14 * min(self.vocabulary, LOSS_COLUMNS) * self.hidden
        if workload.training is None:
            head = loss + 4 * self.checkpoint_bytes(tokens) if workload.scoring else 0
            return max(self._inferring_bytes(workload) + scores, head) + 16 * self.vocabulary
        layer = self.layer_bytes(tokens)
        layer += max(2 * layer, tokens * self.mixing.recorded) + tokens * min(tokens, KEPT_MASK_KEYS) * self.itemsize
        # A large tensor's gradient exists twice while it is added or moved, and a tied one has two parts to sum.
        largest = max((spec.nbytes for spec in workload.training.trunk), default=0)
        update = min(32 * UPDATE_BLOCK_ELEMENTS, 8 * self.nbytes)
        return (
            self._checkpoints(workload)
            + max(layer + scores, loss + 8 * self.checkpoint_bytes(tokens))
            + (2 + self.tied) * largest
            + update
        )
