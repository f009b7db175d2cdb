"""Adafactor over the trunk and the expert pages. Its state is a row and a column for each matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.kernels.precision import at_least_fp32
from pagemoe.kernels.rounding import Index, Operand
from pagemoe.memory.needs import UPDATE_BLOCK_ELEMENTS
from pagemoe.options import TrainConfig, check_number, check_pair
from pagemoe.pager.header import Spec
from pagemoe.pager.reader import row_blocks
from pagemoe.training import cpu_update, fused
from pagemoe.training.change import Change, one_by_one
from pagemoe.training.optimizer import PagedOptimizer, Rule


@dataclass(frozen=True, kw_only=True)
class AdafactorRule(Rule):
    def describe(self) -> str:
        return "adafactor" + ", master weights" * self.master_weights

    def moments(self, spec: Spec) -> dict[str, Spec]:
        shape, dtype = spec.shape, at_least_fp32(spec.dtype)
        if len(shape) < 2:
            return {"variance": Spec(shape, dtype)}
        return {"row_var": Spec((*shape[:-1], 1), dtype), "col_var": Spec((*shape[:-2], 1, shape[-1]), dtype)}

    def update(self, changes: Sequence[Change], group: Any) -> None:
        if cpu_update.suits(changes[0].weight, changes[0].grad):
            one_by_one(cpu_update.adafactor)(changes, group)
        else:
            fused.choose(fused.adafactor, _update, changes[0])(changes, group)


@one_by_one
def _update(weight: Operand, grad: Operand, state: dict[str, Operand], step: int, group: Any) -> None:
    blocks: list[Index] = row_blocks(weight.shape, UPDATE_BLOCK_ELEMENTS) if len(weight.shape) == 2 else [...]
    moments = {name: operand.read(...) for name, operand in state.items()}
    for name, mean in _mean_squares(grad, blocks).items():
        state[name].write(..., moments[name].lerp_(mean, step ** group["beta2_decay"]))
    least, least_scale = group["eps"]
    least = torch.finfo(next(iter(moments.values())).dtype).eps if least is None else least

    def direction(index: Index) -> Tensor:
        return _variance(moments, index, least).clamp_(min=least * least).rsqrt_().mul_(grad.read(index))

    # The step's size depends on the whole tensor, so a tensor of several blocks is visited twice.
    only = direction(...) if len(blocks) == 1 else None
    count, lr = math.prod(weight.shape), float(group["lr"])
    size = _rms([_square(direction(index) if only is None else only) for index in blocks], count)
    scale = max(least_scale, _rms([_square(weight.read(index)) for index in blocks], count))
    alpha = scale * min(lr, step**-0.5) / max(1.0, size / group["d"])
    for index in blocks:
        block = weight.read(index)
        if group["weight_decay"]:
            block.mul_(1 - lr * group["weight_decay"])
        weight.write(index, block.sub_(direction(index) if only is None else only, alpha=alpha))


def _mean_squares(grad: Operand, blocks: list[Index]) -> dict[str, Tensor]:
    if len(grad.shape) < 2:
        return {"variance": grad.read(...).square()}
    rows, columns = [], None
    for index in blocks:
        squares = grad.read(index).square()
        rows.append(squares.mean(-1, keepdim=True))
        columns = squares.sum(-2, keepdim=True) + (0 if columns is None else columns)
    assert columns is not None
    return {"row_var": torch.cat(rows), "col_var": columns / grad.shape[-2]}


def _variance(moments: dict[str, Tensor], index: Index, least: float) -> Tensor:
    if "variance" in moments:
        return moments["variance"].clone()
    rows = moments["row_var"]
    return rows[index] / rows.mean(-2, keepdim=True).clamp_(min=least) * moments["col_var"]


def _square(block: Tensor) -> float:
    return float(torch.dot(block.view(-1), block.view(-1)))


def _rms(squares: list[float], count: int) -> float:
    return math.sqrt(math.fsum(squares) / max(count, 1))


class PagedAdafactor(PagedOptimizer):
    """`torch.optim.Adafactor`, as if each expert were a set of parameters of its own.

    `lr` is relative: a step moves a tensor by at most that share of its root mean square.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        trunk_lr_factor: float = TrainConfig.trunk_lr_factor,
        master_weights: bool = False,
        step_in_backward: bool = False,
        seed: int = TrainConfig.seed,
    ) -> None:
        check_number("minus beta2_decay", -beta2_decay)
        check_pair("eps", eps)
        check_number("d", d, positive=True)
        super().__init__(
            model,
            AdafactorRule(master_weights=master_weights),
            {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay},
            max_grad_norm=max_grad_norm,
            trunk_lr_factor=trunk_lr_factor,
            step_in_backward=step_in_backward,
            seed=seed,
        )
