"""Several served experts at once, averaged over those that answer in time."""

import queue
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pagemoe.kernels.precision import at_least_fp32
from pagemoe.options import check_count
from pagemoe.pager.errors import PagemoeError
from pagemoe.remote.connection import PendingCall
from pagemoe.remote.expert import RemoteExpert, as_rows
from pagemoe.remote.settings import check_timeout
from pagemoe.remote.wire import Message, RemoteError

_LAST_WORDS_SECONDS = 1.0  # once too many have failed, the rest get this long to be named in the error too


@dataclass(frozen=True)
class _Quorum:
    option: str  # its name, for errors
    least: int
    grace: float | None  # seconds for the rest, once `least` have answered
    limit: float | None


class RemoteMixture(nn.Module):
    """`omitted[i]` and `omitted_backward[i]` count the passes in which expert `i` was asked and left out."""

    def __init__(
        self,
        remote_experts: Iterable[RemoteExpert],
        *,
        k_min: int = 1,
        timeout_after_k_min: float | None = None,
        timeout_total: float | None = None,
        backward_k_min: int = 1,
        backward_timeout: float | None = None,
    ) -> None:
        super().__init__()
        experts = list(remote_experts) if isinstance(remote_experts, Iterable) else []
        if not experts or not all(isinstance(expert, RemoteExpert) for expert in experts):
            raise PagemoeError("a RemoteMixture takes a list of one or more RemoteExperts")
        check_timeout("timeout_after_k_min", timeout_after_k_min, positive=False)
        check_timeout("timeout_total", timeout_total)
        check_timeout("backward_timeout", backward_timeout)
        self._forward = _Quorum("k_min", k_min, timeout_after_k_min, timeout_total)
        self._backward = _Quorum("backward_k_min", backward_k_min, None, backward_timeout)
        for quorum in (self._forward, self._backward):
            check_count(quorum.option, quorum.least)
            if quorum.least > len(experts):
                raise PagemoeError(f"{quorum.option} is {quorum.least}, but there are only {len(experts)} experts")
        self.experts: Any = nn.ModuleList(experts)
        self.omitted, self.omitted_backward = [0] * len(experts), [0] * len(experts)

    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """`hidden` is `[..., hidden]`. `logits` is `[experts]`, or `[..., experts]` for weights that vary by token."""
        rows, count = as_rows(hidden), len(self.experts)
        shapes = (count,), (*hidden.shape[:-1], count)
        if not isinstance(logits, Tensor) or not logits.is_floating_point() or logits.shape not in shapes:
            raise PagemoeError(f"logits must be a floating-point tensor of shape {[count]} or {list(shapes[1])}")
        per_token = logits.to(hidden.device).expand(shapes[1]).reshape(len(rows), count)
        return _Mixture.apply(rows, per_token, self).view(hidden.shape)

    def _ask(self, asked: Iterable[int], rows: Tensor, dy: Tensor | None = None) -> dict[int, Tensor]:
        """The outputs, or with `dy` the input gradients, of those that answer, in the experts' order."""
        quorum, omitted = (self._forward, self.omitted) if dy is None else (self._backward, self.omitted_backward)
        experts, start = {i: self.experts[i] for i in asked}, time.monotonic()
        on_cpu = rows.cpu(), None if dy is None else dy.cpu()
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        calls: dict[int, PendingCall] = {}
        try:
            for i, expert in experts.items():
                limit = quorum.limit or expert._connection.timeout
                calls[i] = PendingCall(expert._connection, expert._request(*on_cpu), limit, partial(ended.put, i))
            answers, failures = _await(calls, ended, quorum, start)
        finally:
            for call in calls.values():
                call.cancel()
        missing = [i for i in experts if i not in answers]
        for i in missing:
            omitted[i] += 1
        if len(answers) < quorum.least:
            late = f"no answer after {time.monotonic() - start:.3g} s"
            causes = (f"expert {experts[i].uid} at {failures.get(i, f'{experts[i].address}: {late}')}" for i in missing)
            summary = (
                f"{len(answers)} of the {len(experts)} experts asked answered, but {quorum.option} is {quorum.least}"
            )
            raise RemoteError("UNAVAILABLE", "; ".join((summary, *causes)))
        name = "output" if dy is None else "d_hidden"
        return {i: answers[i].tensors[name].to(rows.device) for i in sorted(answers)}


def _await(
    calls: Mapping[int, PendingCall], ended: "queue.SimpleQueue[int]", quorum: _Quorum, start: float
) -> tuple[dict[int, Message], dict[int, RemoteError]]:
    answers: dict[int, Message] = {}
    failures: dict[int, RemoteError] = {}
    deadlines = [] if quorum.limit is None else [start + quorum.limit]
    while len(answers) + len(failures) < len(calls):
        try:
            i = ended.get(timeout=max(0, min(deadlines) - time.monotonic()) if deadlines else None)
        except queue.Empty:
            break
        try:
            answers[i] = calls[i].result()
        except RemoteError as error:
            failures[i] = error
        if len(answers) >= quorum.least and quorum.grace is not None:
            deadlines.append(time.monotonic() + quorum.grace)
        elif len(calls) - len(failures) < quorum.least:
            deadlines.append(time.monotonic() + _LAST_WORDS_SECONDS)
    return answers, failures


def _shares(logits: Tensor, rows: Tensor, experts: Iterable[int]) -> Tensor:
    """`[tokens, experts]`: the softmax over these experts alone."""
    return logits[:, list(experts)].softmax(1, dtype=at_least_fp32(rows.dtype))


def _average(shares: Tensor, values: Iterable[Tensor]) -> Tensor:
    return sum((share[:, None] * value for share, value in zip(shares.T, values, strict=True)), shares.new_zeros(()))


class _Mixture(torch.autograd.Function):
    """Backward gives the gradients of the mixture over the experts that answer both passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, logits: Tensor, mixture: RemoteMixture) -> Tensor:
        outputs = mixture._ask(range(len(mixture.experts)), rows)
        ctx.mixture, ctx.answered = mixture, list(outputs)
        ctx.save_for_backward(rows, logits, *outputs.values())
        return _average(_shares(logits, rows, outputs), outputs.values()).to(rows.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, logits, *saved = ctx.saved_tensors
        outputs = dict(zip(ctx.answered, saved, strict=True))
        # Tokens are independent, so each one's share can be applied after the server's work, once it is known.
        d_rows = ctx.mixture._ask(ctx.answered, rows, dy)
        shares = _shares(logits, rows, d_rows)
        d_shares = torch.stack([(dy.to(shares.dtype) * outputs[i]).sum(1) for i in d_rows], dim=1)
        d_logits = torch.zeros_like(logits)
        d_logits[:, list(d_rows)] = (shares * (d_shares - (shares * d_shares).sum(1, keepdim=True))).to(logits.dtype)
        return _average(shares, d_rows.values()).to(rows.dtype), d_logits, None
