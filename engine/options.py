"""The settings a user gives, with their defaults. Light to import, so that the CLI can read them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pagemoe.pager.errors import PagemoeError

DISPATCHES = ("grouped", "rectangle")
DTYPES = ("auto", "float32", "bfloat16", "float16")
DASHBOARDS = ("tensorboard", "wandb")
LORA_TARGETS = ("attention", "experts", "shared", "dense")
METHODS = ("all", "experts", "lora")
MOMENT_DTYPES = ("float32", "bfloat16")
OPTIMIZERS = ("adamw", "adafactor")
PRESETS = ("demo", "granite-1b", "qwen3-30b")
QUANTISATIONS = ("int8", "int4")
SCHEDULES = ("cosine", "linear", "constant")
ZERO_STAGES = (0, 1, 2)
MOST_SEQUENCES = 65_536  # in one optimiser step, whose micro-batches are all in memory at once


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise PagemoeError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        found = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise PagemoeError(f"{name} must be a pagemoe.{kind.__name__}, not a {found}")


def check_pair(name: str, value: object) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise PagemoeError(f"{name} must be a pair of numbers, not {value!r}")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise PagemoeError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_number(name: str, value: object, *, positive: bool = False, below: float = math.inf) -> None:
    if not isinstance(value, int | float) or not 0 <= value < below or (positive and value == 0):
        limit = "" if below == math.inf else f" and below {below:g}"
        raise PagemoeError(f"{name} must be a number {'above' if positive else 'of at least'} 0{limit}, not {value!r}")


def lora_targets(given: object) -> tuple[str, ...]:
    """From a list of names, or one string with commas. Their order means nothing."""
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set) or not names:
        raise PagemoeError(f"LoRA's targets must be one or more of {', '.join(LORA_TARGETS)}, not {given!r}")
    for name in names:
        check_choice("each of LoRA's targets", name, (*LORA_TARGETS, "all"))
    return tuple(name for name in LORA_TARGETS if name in names or "all" in names)


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """Adapters, by default on attention and on every routed expert: `y += alpha / rank * x @ A.T @ B.T`."""

    rank: int = 8
    alpha: float = 16.0
    seed: int = 0
    targets: tuple[str, ...] = ("attention", "experts")

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", lora_targets(self.targets))
        check_count("rank", self.rank)
        check_number("alpha", self.alpha, positive=True)
        check_count("seed", self.seed, 0)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """What a `Trainer` does with gradients. docs/api.md describes each field."""

    lr: float = 1e-4
    grad_accum: int = 1
    optimizer: str = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    max_grad_norm: float | None = 1.0
    trunk_lr_factor: float = 1.0
    steps: int | None = None
    warmup_steps: int = 0
    schedule: str = "cosine"
    balance_coef: float = 0.0
    z_coef: float = 0.0
    moment_dtype: str = "float32"
    master_weights: bool = False
    step_in_backward: bool = False
    offload_activations: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("moment_dtype", self.moment_dtype, MOMENT_DTYPES)
        check_count("grad_accum", self.grad_accum)
        check_count("warmup_steps", self.warmup_steps, 0)
        for name in ("lr", "weight_decay", "trunk_lr_factor", "balance_coef", "z_coef"):
            check_number(name, getattr(self, name))
        if self.steps is not None:
            check_count("steps", self.steps)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, positive=True)
        if self.step_in_backward and self.grad_accum > 1:
            raise PagemoeError("stepping in backward keeps no gradients to accumulate, so grad_accum must be 1")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of `pagemoe train` that decide the result. A run stores them, with each None filled in."""

    trainable: str = "all"
    experts_top: int | None = None
    lora_rank: int = LoraConfig.rank
    lora_alpha: float = LoraConfig.alpha
    lora_targets: str = ",".join(LoraConfig.targets)
    steps: int | None = None
    batch_size: int = 4
    seq_len: int = 512
    grad_accum: int = TrainConfig.grad_accum
    val_split: float = 0.0
    optimizer: str = TrainConfig.optimizer
    lr: float | None = None
    trunk_lr_factor: float = TrainConfig.trunk_lr_factor
    schedule: str = TrainConfig.schedule
    warmup_steps: int | None = None
    weight_decay: float = TrainConfig.weight_decay
    max_grad_norm: float = TrainConfig.max_grad_norm or 0.0
    balance_coef: float | None = None
    z_coef: float = TrainConfig.z_coef
    moment_dtype: str = TrainConfig.moment_dtype
    master_weights: bool = TrainConfig.master_weights
    step_in_backward: bool = TrainConfig.step_in_backward
    offload_activations: bool = TrainConfig.offload_activations
    seed: int = TrainConfig.seed

    def __post_init__(self) -> None:
        if self.batch_size > MOST_SEQUENCES:
            raise PagemoeError(f"--batch-size is in sequences: {MOST_SEQUENCES} is the most, not {self.batch_size}")
        if self.grad_accum > self.batch_size:
            raise PagemoeError(f"--grad-accum {self.grad_accum} cannot split a --batch-size of {self.batch_size}")
        self.train_config()

    @property
    def micro_batch_size(self) -> int:
        return -(-self.batch_size // self.grad_accum)

    def lora(self) -> LoraConfig | None:
        if self.trainable != "lora":
            return None
        targets = lora_targets(self.lora_targets)
        return LoraConfig(rank=self.lora_rank, alpha=self.lora_alpha, seed=self.seed, targets=targets)

    def train_config(self) -> TrainConfig:
        shared: dict[str, Any] = {f.name: getattr(self, f.name, None) for f in fields(TrainConfig)}
        given = {name: value for name, value in shared.items() if value is not None and name != "max_grad_norm"}
        return TrainConfig(**given, max_grad_norm=self.max_grad_norm or None)


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """How ranks divide the work. It changes a result only by rounding, so a run does not store it."""

    expert_parallel: int = 1
    lanes: int = 1
    zero_stage: int = 0
    check_coverage: bool = True
    check_routing: bool = True
    timeout: float = 1800.0  # seconds. Replicas wait this long for rank 0 to write a whole save

    def __post_init__(self) -> None:
        check_count("expert_parallel", self.expert_parallel)
        check_count("lanes", self.lanes)
        check_choice("zero_stage", self.zero_stage, ZERO_STAGES)
        check_number("timeout", self.timeout, positive=True, below=1e6)

    def check_divides(self, ranks: int) -> None:
        for name, width in (("expert parallelism", self.expert_parallel), ("lanes", self.lanes)):
            if ranks % width:
                raise PagemoeError(
                    f"{name} of {width} needs a multiple of {width} ranks, not {ranks}; "
                    f"start them with `torchrun --nproc-per-node {width}`"
                )


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None leaves a setting to the model's generation config."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "repetition_penalty"):
            check_number(name, getattr(self, name) or 0)
