"""Proving a machine: its speeds, and small models on its device against the CPU's results."""

import platform
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.presets import PRESET_CONFIGS
from pagemoe.decode.paths import path_of
from pagemoe.kernels import backends
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.loader.build import build_paged
from pagemoe.memory.machine import free_ram
from pagemoe.models.creation import create
from pagemoe.options import TrainConfig
from pagemoe.tools import rates
from pagemoe.training.trainer import StepResult, Trainer
from pagemoe.units import MIB, format_size

PASSED, FELL_BACK, FAILED, SKIPPED = "passed", "fell back", "failed", "skipped"
_PACKAGES = "pagemoe", "torch", "transformers", "triton", "numba"
_SMALL = PRESET_CONFIGS["demo"] | {"hidden_size": 256, "num_hidden_layers": 2, "num_experts": 8}
_HYBRID = _SMALL | {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 128,
    **{f"linear_{kind}_head_dim": 32 for kind in ("key", "value")},
    **{f"linear_num_{kind}_heads": 4 for kind in ("key", "value")},
}
_RESIDENT, _PROMPT, _STEPS = 6, 24, 4
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 5e-2}  # of the norm of the CPU's result
_SLOWER = re.compile("failed the check|slower")  # in a warning
_PATH = re.compile(r"""(?<![\w.])(?:[A-Za-z]:|~)?[\\/](?:[^\\/'"\n:]+[\\/])+[^\s\\/'":]*""")


@dataclass(frozen=True)
class Finding:
    name: str
    status: str
    detail: str
    seconds: float

    @property
    def ok(self) -> bool:
        """A fallback is slower, and as right."""
        return self.status != FAILED


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    found: dict[str, Any] = {"system": f"{platform.system()} {platform.machine()}", "versions": versions}
    found |= {"cpu": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads(), "device": str(device)}
    found |= {"ram_bytes": psutil.virtual_memory().total, "gpu": None}
    if device.type == "cuda":
        name, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        found["gpu"] = {"name": name, "capability": f"{major}.{minor}", "cuda": torch.version.cuda}
        found["gpu"]["memory_bytes"] = torch.cuda.mem_get_info(device)[1]
    return found


def examine(device: torch.device, workdir: Path) -> Iterator[Finding]:
    """Each check runs whatever became of those before it."""
    (workdir := workdir.resolve()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=workdir) as folder, internals.quiet():
        trials = _Trials(device, Path(folder))
        checks: dict[str, Callable[[], tuple[str, str]]] = {
            "disk": trials.disk,
            "memory": trials.memory,
            "link": trials.link,
            "generation": partial(trials.generation, "plain", _RESIDENT),
            "generation with one slot": partial(trials.generation, "plain", 1),
            "4-bit hybrid generation": partial(trials.generation, "hybrid", _RESIDENT),
            "training": partial(trials.training, "plain", "all", "adafactor"),
            "bf16 training": trials.half_training,
            "4-bit LoRA training": partial(trials.training, "hybrid", "lora", "adamw"),
            "save and resume": trials.resuming,
        }
        for name, check in checks.items():
            yield _finding(name, check, workdir)


def _finding(name: str, check: Callable[[], tuple[str, str]], workdir: Path) -> Finding:
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            status, detail = check()
        except Exception as error:  # a driver, a compiler or the disk may raise anything
            status, detail = FAILED, f"{type(error).__name__}: {error}"
    slower = list(filter(_SLOWER.search, dict.fromkeys(str(warning.message) for warning in caught)))
    detail = ". ".join([detail, *slower])
    for own in (workdir, Path.home()):  # their last parts may hold spaces
        detail = detail.replace(str(own), "/a/folder") if own != own.parent else detail
    status = FELL_BACK if slower and status == PASSED else status
    return Finding(name, status, _PATH.sub("<path>", detail), round(time.perf_counter() - start, 1))


class _Trials:
    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device, self._folder = device, folder
        self._ids = torch.randint(256, (2 * _STEPS, _PROMPT + _STEPS), generator=torch.Generator().manual_seed(0))

    def disk(self) -> tuple[str, str]:
        rate = rates.disk_rate(self._folder, 4 * MIB, rates.MOST_SAMPLE_BYTES)
        return PASSED, f"{rate / 1e9:.2f} GB/s for reads of 4 MiB in the workdir"

    def memory(self) -> tuple[str, str]:
        rate = rates.stream_rate(None, rates.MOST_SAMPLE_BYTES, torch.empty(0, dtype=torch.bfloat16))
        detail = f"{format_size(free_ram())} of RAM is free, and a token goes through weights at {rate / 1e9:.1f} GB/s"
        return (PASSED, detail) if cpu_kernels() else (FELL_BACK, f"{detail}, without the CPU's kernels")

    def link(self) -> tuple[str, str]:
        if self._device.type != "cuda":
            return SKIPPED, "the device is the CPU"
        return PASSED, f"{rates.link_rate(rates.MOST_SAMPLE_BYTES, self._device) / 1e9:.1f} GB/s from pinned memory"

    @torch.no_grad()
    def generation(self, kind: str, resident: int) -> tuple[str, str]:
        """A prompt and then single tokens, against the whole text at once."""
        source, ids = self._source(kind), self._ids[:1]
        if kind == "plain":
            expected = AutoModelForCausalLM.from_pretrained(source)(ids).logits
        else:
            with closing((plain := self._model(source, "cpu", dtype="float32")).pager):
                expected = plain(ids, use_cache=False).logits
        with closing((model := self._model(source, self._device, resident=resident)).pager):
            cache, logits = None, []
            for part in ids.to(self._device).split([_PROMPT, *[1] * _STEPS], 1):
                output = model(part, use_cache=True, **internals.cache_keyword(cache))
                cache = internals.cache_in(output)
                logits.append(output.logits.cpu())
            path = path_of(model)
        error = _error("logits", torch.cat(logits, 1), expected, model.dtype)
        return FELL_BACK if path.name == "modules" else PASSED, f"{error}. It decodes {path.words}"

    def training(self, kind: str, method: str, optimizer: str) -> tuple[str, str]:
        changes = []
        for device, resident in ((self._device, _RESIDENT), ("cpu", None)):
            model = self._model(self._source(kind), device, trainable=method, resident=resident, dtype="float32")
            with closing(model.pager), closing(self._trainer(model, optimizer)) as trainer:
                before = _weights(model)
                self._train(trainer, range(2))
                changes.append(_weights(model) - before)
        return self._trained(_error("changes to the weights", changes[0], changes[1], torch.bfloat16))

    def half_training(self) -> tuple[str, str]:
        """Each device rounds with noise of its own, so the weights cannot be compared."""
        found = []
        for device in (self._device, "cpu"):
            model = self._model(self._source("plain"), device, trainable="all", resident=_RESIDENT, dtype="bfloat16")
            with closing(model.pager), closing(self._trainer(model, "adafactor")) as trainer:
                found.append(torch.tensor([(step.loss, step.grad_norm) for step in self._train(trainer, range(3))]))
        ratios = found[0] / found[1]
        return self._trained(_error("losses and gradient norms", ratios, torch.ones_like(ratios), torch.bfloat16))

    def _trained(self, detail: str) -> tuple[str, str]:
        if self._device.type == "cuda" and not backends.runs_triton(self._device):
            return FELL_BACK, f"{detail}. torch computes it: Triton is missing or off, or the GPU is older than Ampere"
        return PASSED, detail

    def resuming(self) -> tuple[str, str]:
        run, found = self._folder / "run", []
        for source in (self._source("plain"), run):
            model = self._model(source, self._device, trainable="all", resident=_RESIDENT, dtype="bfloat16")
            with closing(model.pager), closing(self._trainer(model, "adamw")) as trainer:
                if source is run:
                    trainer.load(run)
                else:
                    self._train(trainer, range(2))
                    trainer.save(run)
                saved = _weights(model)
                self._train(trainer, range(2, _STEPS))
                found.append((saved, _weights(model) - saved))
        if not torch.equal(found[0][0], found[1][0]):
            raise ArithmeticError("the weights that were loaded are not those that were saved")
        error = _error("later changes", found[1][1], found[0][1], torch.bfloat16, "an unbroken run's")
        return PASSED, f"The weights come back bit for bit. {error}"

    def _source(self, kind: str) -> Path:
        if not (folder := self._folder / kind).exists():
            create(folder, config=_SMALL if kind == "plain" else _HYBRID, quant=None if kind == "plain" else "int4")
        return folder

    def _model(self, source: Path, device: torch.device | str, **options: Any) -> Any:
        torch.manual_seed(0)
        return build_paged(source, device, workdir=self._folder, max_context=256, **options)

    def _trainer(self, model: Any, optimizer: str) -> Trainer:
        return Trainer(model.train(), TrainConfig(optimizer=optimizer, lr=0.01, eps=1e-4))

    def _train(self, trainer: Trainer, steps: range) -> list[StepResult]:
        batches = (self._ids[2 * step : 2 * step + 2].to(trainer.optimizer.device) for step in steps)
        return [trainer.train_step([{"input_ids": ids, "labels": ids}]) for ids in batches]


def _weights(model: Any) -> Tensor:
    tensors = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    return torch.cat([tensor.flatten().to("cpu", torch.float32) for tensor in tensors])


def _error(name: str, found: Tensor, expected: Tensor, dtype: torch.dtype, whose: str = "the CPU's") -> str:
    share = float((found.float() - expected).norm() / expected.norm())
    words = f"The {name} differ from {whose} by {share:.1e} of their size"
    if not share <= _TOLERANCES[dtype]:
        raise ArithmeticError(words)
    return words
