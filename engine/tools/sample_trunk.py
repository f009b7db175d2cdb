"""One layer of each kind and a strip of the head, with random weights, to time in place of a whole trunk."""

import copy
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.stored import StoredMatrix
from pagemoe.loader.build import ModelLoader
from pagemoe.models.loss import Head, summed_loss
from pagemoe.models.quantised_trunk import convert_modules
from pagemoe.models.recompute import checkpointed, precision_for
from pagemoe.models.shells import Stack
from pagemoe.tools import rates

_VOCABULARY = 4096  # rows of an embedding or the head
_MOST_TOKENS = 2048  # of a timed pass. A longer one is taken to cost as much for each token


class Call(NamedTuple):
    layer: nn.Module
    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class TrainingPass(NamedTuple):
    seconds: float
    expert_forwards: float  # of each layer: 2 where recomputing it cannot stop short of the experts


class SampleTrunk:
    """Each figure is for the whole model, less its experts."""

    def __init__(self, loader: ModelLoader, like: Tensor) -> None:
        self._like, self._vocabulary, self._expert_forwards = like, loader.planner.trunk.vocabulary, 0
        skeleton, stack = copy.deepcopy(loader.skeleton), Stack.of(loader.skeleton)
        self._model, self._counts = stack.sample(skeleton), Counter(stack.first_alike(skeleton))
        self._layers = stack.layers(self._model)
        skipped = {m for place, layer in enumerate(self._layers) if place not in self._counts for m in layer.modules()}
        used = {name: module for name, module in self._model.named_modules() if module not in skipped}
        self._shrink_vocabulary()
        quantised = {name: m for name, m in loader.quantised.items() if isinstance(used.get(name), nn.Linear)}
        convert_modules(self._model, {name: self._random(used[name], m) for name, m in quantised.items()})
        for module in used.values():
            self._fill(module)
        for experts in internals.stock_experts(self._model).values():
            experts.forward = self._in_place_of_experts
        loader.speed_up(self._model)

    def prefill(self, tokens: int) -> float:
        calls, _ = self._calls(1, tokens)
        with torch.no_grad(), precision_for(self._like):
            return sum(count * self._seconds(_forward, calls[place]) for place, count in self._counts.items())

    def training(self, rows: int, length: int, kept: float) -> TrainingPass:
        """Forward and backward, with the loss. A share of the layers is `kept`, and not recomputed."""
        shape = max(1, min(rows, _MOST_TOKENS // length)), min(length, _MOST_TOKENS)
        (calls, output), seconds, forwards = self._calls(*shape), 0.0, []
        for place, count in self._counts.items():
            passes = 0.0
            for share, recomputes in ((1 - kept, True), (kept, False)):
                if share:
                    seconds += share * count * self._seconds(self._train, calls[place], recomputes)
                    passes += share * self._expert_forwards
            forwards += [passes] * count if passes else []
        head = Head(self._model, type(self._model).forward, output)
        seconds += self._seconds(self._score, head, output[0]) * self._vocabulary / head.linear.out_features
        return TrainingPass(seconds * rows * length / (shape[0] * shape[1]), sum(forwards) / len(forwards))

    def _seconds(self, work: Any, *args: Any) -> float:
        return rates.seconds_of(partial(work, *args), self._like.device)

    def _train(self, call: Call, recomputes: bool) -> None:
        self._expert_forwards, hidden = 0, call.hidden.detach().requires_grad_()
        with nullcontext() if recomputes else precision_for(self._like):
            layer = partial(checkpointed, self._like, call.layer) if recomputes else call.layer
            output = layer(hidden, *call.args, **call.kwargs)
        (output[0] if isinstance(output, tuple) else output).backward(call.hidden)

    def _score(self, head: Head, hidden: Tensor) -> None:
        targets = torch.zeros(hidden.shape[:-1], dtype=torch.long)
        with precision_for(self._like):
            loss = summed_loss(head, hidden.detach().requires_grad_(), targets, self._vocabulary)
        loss.backward()

    def _calls(self, rows: int, length: int) -> tuple[dict[int, Call], Any]:
        """What the model gives each sampled layer, and what its backbone returns."""
        calls: dict[int, Call] = {}

        def note(place: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            kwargs = dict(kwargs)
            calls[place] = Call(layer, args[0] if args else kwargs.pop("hidden_states"), args[1:], kwargs)

        hooks = [self._layers[p].register_forward_pre_hook(partial(note, p), with_kwargs=True) for p in self._counts]
        ids = torch.ones(rows, length, dtype=torch.long, device=self._like.device)
        with torch.no_grad(), precision_for(self._like), internals.quiet():
            output = self._model.base_model(input_ids=ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        return calls, output

    def _in_place_of_experts(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Like the experts, it saves its inputs for backward before it counts as having run."""
        output = hidden * top_k_weights[..., :1].to(hidden.dtype)
        self._expert_forwards += 1
        return output

    def _shrink_vocabulary(self) -> None:
        head = self._model.get_output_embeddings()
        for module in (head, *(m for m in self._model.modules() if isinstance(m, nn.Embedding))):
            for name, whole in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(whole[:_VOCABULARY], whole.requires_grad))
            module.padding_idx = None
        head.out_features = len(head.weight)

    def _random(self, linear: Any, matrix: StoredMatrix) -> StoredMatrix:
        rows, columns = linear.weight.shape
        shape = rows, columns
        return replace(matrix, shape=shape, read=lambda: rates.random_matrix(matrix.format, *shape, self._like).tensors)

    def _fill(self, module: nn.Module) -> None:
        for name, meta in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if meta.is_meta:
                tensor = torch.empty_like(meta, device=self._like.device).copy_(rates.random_row(meta.shape))
                is_parameter = isinstance(meta, nn.Parameter)
                setattr(module, name, nn.Parameter(tensor, meta.requires_grad) if is_parameter else tensor)


def _forward(call: Call) -> None:
    call.layer(call.hidden, *call.args, **call.kwargs)
