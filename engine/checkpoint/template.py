"""What an export is modelled on: the source's tensor names, its untouched tensors, its config and its code."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.expert_layout import locate_experts
from pagemoe.checkpoint.folder import Checkpoint, read_json, usual_type
from pagemoe.checkpoint.packed_format import EXTRAS_FILE, TRUNK_FILE
from pagemoe.checkpoint.stored import OwnLayout, view_of
from pagemoe.checkpoint.towers import language_model_name, left_out_pattern, prediction_fields
from pagemoe.pager.reader import StoredTensor

_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class Template:
    """Keys are names in a checkpoint. A value is read by indexing it with `...`, unless it is on the meta device."""

    used: Mapping[str, Any]  # what the model loads, experts included
    extras: Mapping[str, Any] = field(default_factory=dict)  # towers, prediction layers and the like

    @classmethod
    def default(cls, skeleton: PreTrainedModel) -> "Template":
        """The names and layout of stock `save_pretrained`."""
        state = {k: v for k, v in skeleton.state_dict().items() if k not in skeleton.all_tied_weights_keys}
        return cls(internals.to_stored_names(skeleton, state))

    @classmethod
    def of(cls, skeleton: PreTrainedModel, checkpoint: Checkpoint) -> "Template":
        if isinstance(checkpoint, OwnLayout):
            return cls.default(skeleton)
        if checkpoint.store is None:
            return cls._of_view(skeleton, view_of(skeleton, checkpoint))
        names, left_out = PublishedNames(skeleton, checkpoint.config), left_out_pattern(skeleton)
        trunk = checkpoint.files[TRUNK_FILE].tensors if TRUNK_FILE in checkpoint.files else {}
        extras = checkpoint.files[EXTRAS_FILE].tensors if EXTRAS_FILE in checkpoint.files else {}
        used = {names.of(key): tensor for key, tensor in cls.default(skeleton).used.items()}
        return cls(used, {key: tensor for key, tensor in trunk.items() if left_out.match(key)} | extras)

    @classmethod
    def _of_view(cls, skeleton: PreTrainedModel, view: Mapping[str, Any]) -> "Template":
        places, state = internals.places_of(skeleton, view), skeleton.state_dict()
        used = {key: tensor for key, tensor in view.items() if places[key].name in state}
        paged, found = set[str](), {place.name for place in places.values()}
        for layer in locate_experts(skeleton, view):
            paged |= layer.stored_keys()
            # Experts that a quantiser took apart are fused again, as transformers needs them.
            used |= {name: state[name] for p in layer.parameters if (name := f"{layer.name}.{p}") not in found}
        return cls(used, {key: tensor for key, tensor in view.items() if key not in used and key not in paged})

    def type_for(self, key: str, value: Tensor, dtype: torch.dtype) -> torch.dtype:
        """The type in which a model of `dtype` writes a trunk tensor: the source's own, where that loses nothing.

        A source may keep a few tensors wider than the rest, and a model may widen a few as it loads them.
        """
        stored = self.used.get(key)
        if not isinstance(stored, StoredTensor) or stored.dtype == value.dtype:
            return value.dtype
        if stored.dtype.itemsize > value.dtype.itemsize:
            return value.dtype if stored.dtype == self._usual_type else stored.dtype
        return dtype if stored.dtype == dtype and torch.equal(value.to(dtype).to(value.dtype), value) else value.dtype

    @cached_property
    def _usual_type(self) -> torch.dtype | None:
        return usual_type(tensor for tensor in self.used.values() if isinstance(tensor, StoredTensor))

    def has_prediction_layers(self) -> bool:
        return any("mtp" in key or ".eh_proj." in key for key in self.extras)


class PublishedNames:
    """Some families have a class for text alone, whose modules lie one level higher than in the published class."""

    def __init__(self, model: PreTrainedModel, config: PreTrainedConfig) -> None:
        self.own = self.published = language_model_name(model) + "."
        if type(model.config) is not type(config):
            self.published = language_model_name(internals.build_whole_skeleton(config)) + "."

    def of(self, name: str) -> str:
        return self.published + name.removeprefix(self.own) if name.startswith(self.own) else name

    def common(self, name: str) -> str:
        """An ending that the name has in either class."""
        return name if self.own == self.published else name.removeprefix(self.own)


def as_stored(value: Tensor, stored: StoredTensor) -> Tensor:
    """The source's own bits, if loading them in a narrower type gave `value`."""
    original = stored[...].to(value.device)
    return original if torch.equal(original.to(value.dtype), value) else value


def config_files(
    model: PreTrainedModel, opened: PreTrainedConfig, checkpoint: Checkpoint, template: Template, dtype: torch.dtype
) -> dict[str, bytes]:
    """The source's `config.json` with only what is no longer true changed, and the code that it names.

    `opened` is the config that the model was built from, which differs if `checkpoint` is a store's original.
    """
    values = copy.deepcopy(checkpoint.config_values)
    text = values["text_config"] if isinstance(values.get("text_config"), dict) else values
    loaded = internals.build_skeleton(opened, dtype).config
    is_text = type(model.config) is not type(checkpoint.config)
    _apply_changes(text if is_text else values, *(json.loads(c.to_json_string(False)) for c in (loaded, model.config)))
    if (tied := getattr(model.config, _TIED, None)) != getattr(loaded, _TIED, None):
        values[_TIED] = text[_TIED] = tied
    for holder in (values, text):
        for key in ("quantization_config", "compression_config"):
            holder.pop(key, None)
        holder |= {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in holder}
    if "torch_dtype" not in values:
        values["dtype"] = str(dtype).removeprefix("torch.")
    if not values.get("architectures"):
        values["architectures"] = [type(model).__name__]
    if checkpoint.store is not None and not template.has_prediction_layers():
        text |= dict.fromkeys(prediction_fields(text), 0)
    code = _code_for(values.get("auto_map"), checkpoint.folder)
    if not code:  # so the stock class must load it
        values["model_type"] = checkpoint.config.model_type
        for holder in (values, text):
            holder.pop("auto_map", None)
    if (tokenizer := checkpoint.folder / "tokenizer_config.json").exists():
        code |= _code_for(read_json(tokenizer).get("auto_map"), checkpoint.folder)
    return code | {"config.json": (json.dumps(values, indent=2) + "\n").encode()}


def _apply_changes(values: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """What the user has set on the model's config."""
    for key, value in after.items():
        if key.startswith("_") or (key in before and value == before[key]):
            continue
        if key.endswith("_config") and all(isinstance(each.get(key), dict) for each in (values, before, after)):
            _apply_changes(values[key], before[key], value)
        else:
            values[key] = value


def _code_for(auto_map: Any, folder: Path) -> dict[str, bytes]:
    """The files that an `auto_map` needs, if all are in the folder. They are copied, never run."""
    entries = auto_map.values() if isinstance(auto_map, dict) else ()
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    paths = [folder / f"{str(name).rpartition('.')[0]}.py" for name in classes]
    try:
        paths += [needed for path in paths if path.parent == folder for needed in internals.imported_files(path)]
        return {path.name: path.read_bytes() for path in paths} if {path.parent for path in paths} == {folder} else {}
    except (OSError, UnicodeError):
        return {}
