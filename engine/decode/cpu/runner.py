"""A decoding step as two kernel calls a layer, in place of the sixty torch calls that transformers makes."""

import time
import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.decode.cpu.linear import untracked
from pagemoe.decode.cpu.lockstep import TokenPass, in_lockstep
from pagemoe.decode.route_predictor import guessed
from pagemoe.decode.structure import Structure, structure_of
from pagemoe.experts.executors.token import Token
from pagemoe.kernels.matrix import KINDS, Matrix, cpu_kernels
from pagemoe.models.paged import PagedModel
from pagemoe.quant import codes

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "cache", "past_key_values", "cache_position"}
_HARMLESS = {"use_cache", "logits_to_keep", "return_dict"}
_SPARE_POSITIONS = 256
BATCH_SPARE_POSITIONS = 64  # fewer, since every sequence in a batch holds them
_DISK_BOUND = 0.2  # of a token's time spent waiting for reads


class FusedDecoding:
    """Takes over a pass of one token that continues a plain KV cache. transformers can still use the cache."""

    def __init__(self) -> None:
        self.enabled = True
        self._stalled = 0.0  # the share of recent tokens' time
        self._sequences: weakref.WeakKeyDictionary[Any, _Sequence | None] = weakref.WeakKeyDictionary()

    def prepare(self, model: PagedModel) -> None:
        """Compile the kernels now if this model will need them, so that a reply does not pause at its second token."""
        with model.pager.cache.in_use():
            if self.enabled and structure_of(model) is not None:
                from pagemoe.kernels.cpu.layer import compile_step

                compile_step()

    def forward(self, model: PagedModel, arguments: dict[str, Any]) -> Any:
        """The model's output, or None if this pass is not one for the kernel."""
        ids, cache = arguments.get("input_ids"), internals.cache_in(arguments)
        if ids is None or ids.shape != (1, 1) or not ids.is_cpu or cache is None or not is_plain(arguments):
            return None
        logits = self._run(model, [(ids, arguments.get("position_ids"), cache)])
        return None if logits is None else internals.causal_output(logits[0], cache)

    def forward_many(self, model: PagedModel, tokens: list[int], caches: list[Any]) -> Tensor | None:
        """A token for each of several caches, reading each expert once. Each gets the bits that it would alone."""
        if model.device.type != "cpu" or model.pager.cache.elsewhere:
            return None
        logits = self._run(model, [(torch.tensor([[t]]), None, c) for t, c in zip(tokens, caches, strict=True)])
        return None if logits is None else torch.cat(logits)[:, 0]

    def _run(self, model: PagedModel, inputs: list[tuple[Tensor, Tensor | None, Any]]) -> list[Tensor] | None:
        if not self.enabled or model.training or not untracked():
            return None
        sequences = []
        for ids, positions, cache in inputs:
            layers = internals.plain_cache_layers(cache)
            if not layers or (sequence := self._sequence_of(model, cache, layers, len(inputs) > 1)) is None:
                return None
            sequences.append(partial(sequence.step, model, ids, positions, layers))
        # While the disk sets the pace, a core is better left to the threads that read than to one that spins.
        threads = cpu_kernels().use_threads(torch.get_num_threads() - (self._stalled > _DISK_BOUND))
        counters = model.pager.cache.weights.counters
        start, stalled = time.perf_counter(), counters.stall_seconds
        with model.pager.cache.in_use():
            logits = in_lockstep(model.pager.step, [step(threads) for step in sequences], threads)
        self._stalled += 0.5 * ((counters.stall_seconds - stalled) / (time.perf_counter() - start) - self._stalled)
        return logits

    def _sequence_of(self, model: PagedModel, cache: Any, layers: list[Any], in_batch: bool) -> "_Sequence | None":
        sequence = self._sequences.get(cache)
        if cache not in self._sequences or (sequence is not None and not sequence.owns(layers)):
            structure = structure_of(model) if layers[0].keys.dtype in KINDS and len(layers[0].keys) == 1 else None
            fits = structure is not None and len(structure.layers) == len(layers)
            spare = BATCH_SPARE_POSITIONS if in_batch else max(_SPARE_POSITIONS, cache.get_seq_length() // 4)
            sequence = self._sequences[cache] = _Sequence(structure, layers, spare) if structure and fits else None
        return sequence

    def release(self, cache: Any) -> None:
        """Let go of this cache's store, which would otherwise stay alive while transformers extends the cache."""
        if self._sequences.get(cache) is not None:
            del self._sequences[cache]


def is_plain(arguments: dict[str, Any]) -> bool:
    others = (value for name, value in arguments.items() if name not in _UNDERSTOOD and name not in _HARMLESS)
    mask = arguments.get("attention_mask")
    unmasked = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2 and bool(mask.all()))
    return unmasked and all(value is None or value is False for value in others)


class _Sequence:
    """The job tables and the KV cache of one sequence. The cache's layers are given views of `_store`."""

    def __init__(self, structure: Structure, layers: list[Any], spare: int) -> None:
        from pagemoe.kernels.cpu import layer as kernel

        self._kernel, self._structure = kernel, structure  # the structure keeps the weights' memory alive
        _, key_heads, self._length, size = layers[0].keys.shape
        capacity = self._length + spare
        self._store = layers[0].keys.new_empty((2 * len(layers), 1, key_heads, capacity, size))
        for number, layer in enumerate(layers):  # one layer at a time, so that the cache never exists twice
            for part, name in enumerate(("keys", "values")):
                setattr(layer, name, self._store[2 * number + part, :, :, : self._length].copy_(getattr(layer, name)))
        self._share(layers)
        first = structure.layers[0]
        widest = max(max(matrix.shape) for matrix in first.matrices if matrix is not None)
        self._scratch = np.zeros((kernel.SCRATCH_ROWS, widest), np.float32)
        self._jobs = [self._job_table(number) for number in range(len(layers))]
        self._numbers = [np.array(layer.numbers, np.float64) for layer in structure.layers]
        heads = self._jobs[0][kernel.QUERY, codes.ROWS] // size
        self._heads = np.tile(Matrix(self._store[0, 0, 0]).descriptor(), (heads, 1))
        self._scores = np.empty((len(self._heads), capacity), np.float32)
        self._index, self._weights = np.empty(first.top_k, np.int64), np.empty(first.top_k, np.float32)
        self._guess = np.empty(guessed(first.top_k), np.int64)
        self._final = np.stack([structure.norm.descriptor(), structure.head.descriptor(self._store.dtype)])
        self._final[1, codes.INPUT] = self._scratch[kernel.NORMED].ctypes.data

    def owns(self, layers: list[Any]) -> bool:
        """False once the store is full, the model has changed, or transformers has altered the cache."""
        if not self._structure.unchanged():
            return False
        held = (tensor for layer in layers for tensor in (layer.keys, layer.values))
        return self._length < self._store.shape[3] and all(a is b for a, b in zip(held, self._views, strict=True))

    def step(
        self, model: PagedModel, ids: Tensor, positions: Tensor | None, layers: list[Any], threads: int
    ) -> TokenPass:
        kernel, cpu, scratch = self._kernel, cpu_kernels(), self._scratch
        width = self._embed(model, ids, torch.tensor([[self._length]]) if positions is None else positions)
        hidden, normed = scratch[kernel.HIDDEN, :width], scratch[kernel.NORMED, :width]
        guessing = model.pager.cache.prefetch and not model.pager.cache.all_loaded
        cache, stride, no_guess = self._store.data_ptr(), 2 * self._store[0].nbytes, self._guess[:0]
        for layer, jobs, numbers in zip(self._structure.layers, self._jobs, self._numbers, strict=True):
            guess = self._guess if guessing and layer.experts.local.next else no_guess
            place = self._heads, self._scores, cache, self._length
            kernel.before_experts(jobs, scratch, *place, numbers, self._index, self._weights, guess, threads)
            rows = yield layer.dispatcher, Token(normed, self._index.tolist(), guess.tolist())
            cpu.add_weighted(hidden, rows, self._weights, layer.numbers[2])
            cache += stride
        self._length += 1
        self._share(layers)
        kernel.rms_norm(self._final[0], hidden, normed, width, model.model.norm.variance_epsilon, scratch)
        logits = ids.new_empty((1, 1, self._final[1, codes.ROWS]), dtype=torch.float32)
        self._final[1, codes.OUTPUT] = logits.data_ptr()
        cpu.multiply(self._final[1:], threads)
        return logits.div_(getattr(model, "logits_scaling", 1.0)).to(self._store.dtype)

    def _embed(self, model: PagedModel, ids: Tensor, positions: Tensor) -> int:
        embedded = model.model.embed_tokens(ids).float() * getattr(model.model, "embedding_multiplier", 1.0)
        cos, sin = model.model.rotary_emb(embedded, positions)
        for row, values in ((self._kernel.HIDDEN, embedded), (self._kernel.COS, cos), (self._kernel.SIN, sin)):
            self._scratch[row, : values.shape[-1]] = values.numpy()[0, 0]
        return embedded.shape[-1]

    def _share(self, layers: list[Any]) -> None:
        self._views = self._store[:, :, :, : self._length].unbind()
        for number, layer in enumerate(layers):
            layer.keys, layer.values = self._views[2 * number : 2 * number + 2]

    def _job_table(self, number: int) -> np.ndarray:
        k, layers = self._kernel, self._structure.layers
        following = layers[min(number + 1, len(layers) - 1)].matrices[k.EXPERT_NORM :]
        blank = np.zeros(codes.FIELDS, np.int64)
        matrices = *layers[number].matrices, *following
        jobs = np.stack([blank if m is None else m.descriptor(self._store.dtype) for m in matrices])
        wiring = {
            k.QUERY: (k.NORMED, k.QUERIES),
            k.KEY: (k.NORMED, k.KEYS),
            k.VALUE: (k.NORMED, k.VALUES),
            k.OUT: (k.MIXED, k.UPDATE),
            k.ROUTER: (k.NORMED, k.LOGITS),
            k.NEXT_ROUTER: (k.NEXT_NORMED, k.LOGITS),
        }
        for job, rows in wiring.items():
            jobs[job, codes.INPUT :] = [self._scratch[row].ctypes.data for row in rows]
        return jobs
