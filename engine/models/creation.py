"""`create`: an ordinary Hugging Face checkpoint, or a quantised store, with random weights."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.byte_tokenizer import END_ID, byte_tokenizer
from pagemoe.checkpoint.expert_layout import LayerLayout, decoder_layer_of
from pagemoe.checkpoint.folder import check_supported, make_config, read_json
from pagemoe.checkpoint.presets import PRESET_CONFIGS
from pagemoe.checkpoint.stored import page_specs
from pagemoe.checkpoint.writing import Progress, distinct_state, new_folder, write_weights
from pagemoe.experts.maths import BIAS
from pagemoe.models.packing import PackedLayer, check_columns, write_store
from pagemoe.options import QUANTISATIONS, check_choice, check_count
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.quant.formats import SCALES, Format, Int4, format_named
from pagemoe.seeds import derive_seed, generator_for
from pagemoe.units import MIB

_DRAWN_BYTES = 256 * MIB  # of experts that wait to be written


def create(
    path: str | os.PathLike[str],
    *,
    preset: str = "demo",
    config: Any = None,
    seed: int = 0,
    overrides: Mapping[str, Any] | None = None,
    quant: str | None = None,
) -> Path:
    """Write a random model with a byte tokenizer into a new folder. Only the trunk need fit in RAM.

    `config` replaces the preset: a transformers config, a dict, or the path of a config.json.
    With `quant`, the result is a packed store, and no dense experts ever exist.
    """
    chosen = choose_config(preset, config, overrides or {})
    return write_random_model(Path(path).expanduser(), chosen, seed, quant=quant)


def choose_config(preset: str, config: Any, overrides: Mapping[str, Any]) -> Any:
    check_choice("preset", preset, PRESET_CONFIGS)
    if config is None:
        values = PRESET_CONFIGS[preset]
    elif isinstance(config, str | os.PathLike):
        values = read_json(Path(config) / "config.json" if Path(config).is_dir() else Path(config))
    else:
        values = dict(config) if isinstance(config, Mapping) else config.to_dict()
    base = make_config(values, "the config")
    for name in overrides:
        if not hasattr(base, name):
            raise PagemoeError(f"a {base.model_type} config has no field {name!r}")
    # Either of a field's names may be in use, and an override must replace both.
    canonical = {base.attribute_map.get(name, name): value for name, value in overrides.items()}
    values = {base.attribute_map.get(name, name): value for name, value in values.items()} | canonical
    depth = canonical.get("num_hidden_layers")
    if depth is not None:
        check_count("num_hidden_layers", depth)
        for name, value in values.items():
            if name.endswith("layer_types") and value and name not in canonical:
                values[name] = [value[layer % len(value)] for layer in range(depth)]
    return make_config(values, "the config")


def write_random_model(
    folder: Path, config: PreTrainedConfig, seed: int, progress: Progress | None = None, *, quant: str | None = None
) -> Path:
    if quant is not None:
        check_choice("quant", quant, QUANTISATIONS)
    check_count("seed", seed, 0)
    check_supported(config)
    text, dtype = config.get_text_config(), config.dtype or torch.float32
    has_tokenizer = text.vocab_size > END_ID
    if has_tokenizer:  # no padding id: its embedding would never train
        text.bos_token_id, text.eos_token_id, text.pad_token_id = None, END_ID, None
    skeleton = internals.build_skeleton(config, dtype, towers=True)
    deviation = getattr(text, "initializer_range", 0.02)
    layers = [] if quant is None else _quantised_layers(skeleton, format_named(quant), seed, deviation)
    with new_folder(folder) as draft:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "trunk"))
            trunk = internals.random_trunk(skeleton, dtype)
        if quant is None:
            experts = partial(_random_experts, seed, deviation)
            write_weights(draft, skeleton, distinct_state(trunk), experts, progress=progress)
        else:
            write_store(draft, trunk, distinct_state(trunk), layers, [], progress).write(draft)
        trunk.config.architectures = [type(trunk).__name__]
        trunk.config.save_pretrained(draft)
        trunk.generation_config.save_pretrained(draft)
        if has_tokenizer:
            byte_tokenizer().save_pretrained(draft)
    return folder


def _random_experts(seed: int, deviation: float, layer: LayerLayout) -> Iterator[Tensors]:
    def draw(expert: int) -> Tensors:
        generator = generator_for(seed, layer.index, expert)
        page = {name: torch.zeros(spec.shape, dtype=torch.float32) for name, spec in layer.page.specs.items()}
        return {n: t if n.endswith(BIAS) else t.normal_(0, deviation, generator=generator) for n, t in page.items()}

    return _drawn_in_parallel(draw, layer.count, 2 * layer.page.nbytes)


def _drawn_in_parallel(draw: Callable[[int], Tensors], count: int, page_bytes: int) -> Iterator[Tensors]:
    """torch draws on one core, and each expert has a generator of its own."""
    threads = max(1, min(torch.get_num_threads(), _DRAWN_BYTES // page_bytes))
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, count, threads):
            yield from pool.map(draw, range(start, min(start + threads, count)))


def _quantised_layers(skeleton: PreTrainedModel, format: Format, seed: int, deviation: float) -> list[PackedLayer]:
    layers = []
    for name, module in internals.stock_experts(skeleton).items():
        dense = {key: Spec(tuple(p.shape[1:]), p.dtype) for key, p in module.named_parameters(recurse=False)}
        for key in (key for key in dense if not key.endswith(BIAS)):
            check_columns(format, f"{name}.{key}", dense[key].shape[0 if module.is_transposed else 1])
        layout, number = PageLayout(page_specs(dense, format, module.is_transposed)), decoder_layer_of(name)
        draw, count = partial(_random_levels, seed, deviation, format, layout, number), len(module.down_proj)
        layers.append(PackedLayer(name, number, count, format, layout, _drawn_in_parallel(draw, count, layout.nbytes)))
    return layers


def _random_levels(seed: int, deviation: float, format: Format, layout: PageLayout, layer: int, expert: int) -> Tensors:
    """Uniform levels, scaled to `deviation`. Quantising normal weights would take far longer than writing them."""
    generator, page = np.random.default_rng(derive_seed(seed, layer, expert)), {}
    levels = 16 if isinstance(format, Int4) else 255
    step = deviation / math.sqrt((levels**2 - 1) / 12)
    for name, spec in layout.specs.items():
        if name.endswith(SCALES):
            scales = [step, -7.5 * step] if isinstance(format, Int4) else [step]
            page[name] = torch.tensor(scales, dtype=spec.dtype).expand(spec.shape)
        elif name.endswith(BIAS):
            page[name] = torch.zeros(spec.shape, dtype=spec.dtype)
        else:
            words = generator.bit_generator.random_raw(-(-spec.nbytes // 8))
            data = torch.from_numpy(words.view(np.uint8)[: spec.nbytes]).view(spec.dtype).view(spec.shape)
            page[name] = data if isinstance(format, Int4) else data.clamp_(min=-127)
    return page
