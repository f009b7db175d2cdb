"""The parts of a published model that text never passes through: vision and audio towers, and prediction layers."""

import re
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from pagemoe.pager.errors import PagemoeError

_PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_NO_IMAGES = "pagemoe loads a vision-language model as a text model, so it takes no images, video or audio"


class _NoTower(PagemoeError, AttributeError):
    pass


class AbsentTower(nn.Module):
    """Stands where a tower or its projector was."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PagemoeError(_NO_IMAGES)

    def __getattr__(self, name: str) -> Any:
        raise _NoTower(_NO_IMAGES)


def language_model_name(model: PreTrainedModel) -> str:
    """The name of the innermost model that holds the text embedding."""
    embedding = model.get_input_embeddings()
    parts = next(name for name, module in model.named_modules() if module is embedding).split(".")
    outward = (".".join(parts[:length]) for length in reversed(range(len(parts))))
    return next(name for name in outward if isinstance(model.get_submodule(name), PreTrainedModel))


def remove_towers(model: PreTrainedModel) -> None:
    """Leave only the language model and its head."""
    holder, _, kept = language_model_name(model).rpartition(".")
    if holder and model.config.get_text_config() is not model.config:
        parent = model.get_submodule(holder)
        for name in [name for name, _ in parent.named_children() if name != kept]:
            setattr(parent, name, AbsentTower())


def towers_of(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of the names that the absent towers' tensors have."""
    return tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, AbsentTower))


def prediction_fields(config: Any) -> dict[str, int]:
    """The fields of a text config, or of its JSON, that count layers for multi-token prediction."""
    values = config if isinstance(config, dict) else vars(config)
    return {name: values[name] for name in _PREDICTION_COUNTS if isinstance(values.get(name), int)}


def left_out_pattern(model: PreTrainedModel) -> re.Pattern[str]:
    """Matches the names, as the model would have them, of a checkpoint's tensors that it rightly lacks."""
    config = model.config.get_text_config()
    depth, extra = getattr(config, "num_hidden_layers", 0), max(prediction_fields(config).values(), default=0)
    layers = [f"{language_model_name(model)}.layers.{depth + n}." for n in range(min(extra, depth))]
    return re.compile("|".join([r"(.*\.)?mtp[._]", *map(re.escape, [*towers_of(model), *layers])]))
