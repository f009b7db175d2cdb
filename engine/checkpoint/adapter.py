"""A PEFT adapter folder, opened for reading."""

import json
import math
import re
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

from pagemoe.checkpoint.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    TOKENIZER_FILES,
    has_tokenizer,
    read_json,
    small_files,
)
from pagemoe.checkpoint.identity import file_checksum
from pagemoe.options import LoraConfig
from pagemoe.pager.buffers import aligned_bytes
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile, sync_folder, write_durably
from pagemoe.pager.reader import TensorFile

PEFT_PREFIX = "base_model.model."
_COPY_BYTES = 8 << 20
_LARGEST = 1 << 20  # rank or alpha
# Most variants of LoRA are switched on by a `use_` flag or a `_config`. These are the others, and the harmless ones.
_VARIANTS = ("lora_bias", "alora_invocation_tokens", "layer_replication", "trainable_token_indices")
_HARMLESS = ("use_rslora", "eva_config", "runtime_config")
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too


class Adapter:
    """Plain LoRA, with any tensors that it replaces whole. Every other kind is refused by name."""

    def __init__(self, folder: Path, weights: TensorFile | None = None) -> None:
        self.folder, self.settings = folder, read_settings(folder)
        self.lora = lora_of(self.settings)
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")
        if weights is None and not (folder / ADAPTER_WEIGHTS).exists():
            raise PagemoeError(f"{folder / ADAPTER_WEIGHTS} is missing; pagemoe reads weights from safetensors only")
        self.weights = weights or TensorFile(folder / ADAPTER_WEIGHTS)
        own = small_files(folder, TOKENIZER_FILES) if has_tokenizer(folder) else []
        self.tokenizer_files = {path.name: path.read_bytes() for path in own}

    @cached_property
    def checksum(self) -> str:
        """Of all that decides what the adapter does."""
        settings = {key: value for key, value in self.settings.items() if key != "base_model_name_or_path"}
        return f"{zlib.crc32(json.dumps(settings, sort_keys=True).encode()):08x}{file_checksum(self.weights.file)}"

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """For a module, or a parameter, under the name that the adapter gives it."""
        rank = next((value for pattern, value in self._ranks if pattern.fullmatch(name)), self.lora.rank)
        alpha = next((value for pattern, value in self._alphas if pattern.fullmatch(name)), self.lora.alpha)
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def lists(self, setting: str, name: str) -> bool:
        """Whether `name`, or a module around it, ends as an entry of a list such as `modules_to_save` does."""
        entries = self.settings.get(setting) or ()
        return any(f"{entry}." in f"{name}." for entry in ([entries] if isinstance(entries, str) else entries))

    def over(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """A checkpoint's small files, with the tokenizer that the adapter was trained with if it brings one."""
        stale = TOKENIZER_FILES if self.tokenizer_files else ()
        return {name: content for name, content in files.items() if name not in stale} | self.tokenizer_files

    def copy_to(self, folder: Path) -> None:
        """Durably, and from what was opened: the adapter's own folder may have changed since."""
        folder.mkdir(exist_ok=True)
        for name, content in {ADAPTER_CONFIG: json.dumps(self.settings).encode(), **self.tokenizer_files}.items():
            write_durably(folder / name, content)
        source, copy, buffer = self.weights.file, DataFile.create(folder / ADAPTER_WEIGHTS), aligned_bytes(_COPY_BYTES)
        for offset in range(0, source.size, _COPY_BYTES):
            source.read_into(chunk := buffer[: min(_COPY_BYTES, source.size - offset)], offset)
            copy.write(chunk, offset)
        copy.sync()
        copy.close()
        sync_folder(folder)

    def _patterns(self, setting: str) -> list[tuple[re.Pattern[str], Any]]:
        try:
            return [
                (re.compile(rf"(.*\.)?({key})"), value) for key, value in (self.settings.get(setting) or {}).items()
            ]
        except (re.error, RecursionError, OverflowError) as error:
            raise PagemoeError(f"{self.folder / ADAPTER_CONFIG} has a {setting} that is not valid: {error}") from error


def is_adapter_folder(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def lora_of(settings: dict[str, Any]) -> LoraConfig:
    return LoraConfig(rank=settings["r"], alpha=float(settings["lora_alpha"]))


def read_settings(folder: Path) -> dict[str, Any]:
    """An adapter's config, if pagemoe can apply its kind."""
    if not is_adapter_folder(folder):
        raise PagemoeError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    settings = {"r": 8, "lora_alpha": 8} | read_json(folder / ADAPTER_CONFIG)  # PEFT's defaults
    if kind := _unsupported(settings):
        raise PagemoeError(
            f"the adapter in {folder} has {kind:.80}, which pagemoe cannot apply; "
            "merge it with PEFT's merge_and_unload, and use the result"
        )
    for name, patterns, kinds in (("r", "rank_pattern", (int,)), ("lora_alpha", "alpha_pattern", (int, float))):
        others = settings.get(patterns) or {}
        values: list[Any] = [settings[name], *others.values()] if isinstance(others, dict) else [None]
        if not all(type(value) in kinds and 0 < value <= _LARGEST for value in values):
            raise PagemoeError(f"{folder / ADAPTER_CONFIG} needs positive numbers in {name} and {patterns}")
    for name in ("modules_to_save", "target_parameters"):
        if not isinstance(settings.get(name) or [], list | str):
            raise PagemoeError(f"{folder / ADAPTER_CONFIG} needs a list of names in {name}")
    return settings


def _unsupported(settings: dict[str, Any]) -> str | None:
    allowed = {"peft_type": ("LORA",), "task_type": (None, "CAUSAL_LM"), "init_lora_weights": _PLAIN_STARTS}
    for name, values in allowed.items():
        if settings.get(name) not in values:
            return f"{name} {settings.get(name)}"
    variants = (name for name in settings if name in _VARIANTS or name.startswith("use_") or name.endswith("_config"))
    return next((name for name in variants if settings[name] and name not in _HARMLESS), None)
