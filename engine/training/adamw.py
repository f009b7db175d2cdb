"""AdamW over the trunk and the expert pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pagemoe.kernels.precision import at_least_fp32
from pagemoe.kernels.rounding import Operand
from pagemoe.memory.needs import UPDATE_BLOCK_ELEMENTS
from pagemoe.options import MOMENT_DTYPES, TrainConfig, check_choice, check_number, check_pair
from pagemoe.pager.header import Spec
from pagemoe.pager.reader import row_blocks
from pagemoe.torch_internals import fused_adamw_
from pagemoe.training import fused
from pagemoe.training.change import Change, one_by_one
from pagemoe.training.optimizer import PagedOptimizer, Rule


@dataclass(frozen=True, kw_only=True)
class AdamWRule(Rule):
    moment_dtype: str = TrainConfig.moment_dtype

    def describe(self) -> str:
        return f"adamw, {self.moment_dtype} moments" + ", master weights" * self.master_weights

    def moments(self, spec: Spec) -> dict[str, Spec]:
        narrow = self.moment_dtype == "bfloat16" and spec.dtype != torch.float64
        return dict.fromkeys(
            ("exp_avg", "exp_avg_sq"), Spec(spec.shape, torch.bfloat16 if narrow else at_least_fp32(spec.dtype))
        )

    def update(self, changes: Sequence[Change], group: Any) -> None:
        fused.choose(fused.adamw, _update, changes[0])(changes, group)


@one_by_one
def _update(weight: Operand, grad: Operand, state: dict[str, Operand], step: int, group: Any) -> None:
    changing = (weight, state["exp_avg"], state["exp_avg_sq"])
    beta1, beta2 = group["betas"]
    for index in row_blocks(weight.shape, UPDATE_BLOCK_ELEMENTS):
        w, m, v = blocks = [operand.read(index) for operand in changing]
        fused_adamw_(
            *([w], [grad.read(index)], [m], [v], [], [w.new_full((), step, dtype=torch.float32)]),
            lr=float(group["lr"]),
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
        for operand, block in zip(changing, blocks, strict=True):
            operand.write(index, block)


class PagedAdamW(PagedOptimizer):
    """`torch.optim.AdamW`, as if each expert were a set of parameters of its own."""

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float,
        betas: tuple[float, float] = TrainConfig.betas,
        eps: float = TrainConfig.eps,
        weight_decay: float = TrainConfig.weight_decay,
        max_grad_norm: float | None = None,
        trunk_lr_factor: float = TrainConfig.trunk_lr_factor,
        moment_dtype: str | torch.dtype = TrainConfig.moment_dtype,
        master_weights: bool = False,
        step_in_backward: bool = False,
        seed: int = TrainConfig.seed,
    ) -> None:
        moment_dtype = str(moment_dtype).removeprefix("torch.")
        check_choice("moment_dtype", moment_dtype, MOMENT_DTYPES)
        check_number("eps", eps)
        check_pair("betas", betas)
        for beta in betas:
            check_number("each of betas", beta, below=1)
        super().__init__(
            model,
            AdamWRule(master_weights=master_weights, moment_dtype=moment_dtype),
            {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            max_grad_norm=max_grad_norm,
            trunk_lr_factor=trunk_lr_factor,
            step_in_backward=step_in_backward,
            seed=seed,
        )
