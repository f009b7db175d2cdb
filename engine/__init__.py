"""Run and fine-tune Mixture-of-Experts models that do not fit in memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pagemoe.checkpoint.source import load_tokenizer
    from pagemoe.distributed.start import distribute
    from pagemoe.experts.moe import PagedMoE
    from pagemoe.experts.standalone import PagedExperts
    from pagemoe.integrations.trainers import paged_trainer
    from pagemoe.loader.build import build_paged
    from pagemoe.models.creation import create
    from pagemoe.options import LoraConfig, TrainConfig
    from pagemoe.remote.expert import RemoteExpert
    from pagemoe.remote.mixture import RemoteMixture
    from pagemoe.training.adafactor import PagedAdafactor
    from pagemoe.training.adamw import PagedAdamW
    from pagemoe.training.trainer import Trainer

__all__ = [
    "LoraConfig",
    "PagedAdafactor",
    "PagedAdamW",
    "PagedExperts",
    "PagedMoE",
    "RemoteExpert",
    "RemoteMixture",
    "TrainConfig",
    "Trainer",
    "build_paged",
    "create",
    "distribute",
    "load_tokenizer",
    "paged_trainer",
]

# Importing torch and transformers takes seconds, which `pagemoe --help` should not pay.
_HOMES = {
    "LoraConfig": "options",
    "PagedAdafactor": "training.adafactor",
    "PagedAdamW": "training.adamw",
    "PagedExperts": "experts.standalone",
    "PagedMoE": "experts.moe",
    "RemoteExpert": "remote.expert",
    "RemoteMixture": "remote.mixture",
    "TrainConfig": "options",
    "Trainer": "training.trainer",
    "build_paged": "loader.build",
    "create": "models.creation",
    "distribute": "distributed.start",
    "load_tokenizer": "checkpoint.source",
    "paged_trainer": "integrations.trainers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pagemoe' has no attribute {name!r}")
    return getattr(import_module(f"pagemoe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
