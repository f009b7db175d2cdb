"""A Hugging Face checkpoint folder, opened for reading in place."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.gguf.container import open_parts
from pagemoe.checkpoint.gguf.tokenizer import Vocabulary
from pagemoe.checkpoint.packed_format import STORE_FILE, StoreRecord
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.reader import StoredTensor, TensorFile
from pagemoe.quant.schemes import SETTINGS_FILES, Scheme, scheme_of, take_scheme

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
MAX_JSON_BYTES = 256 << 20
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# By name, because people keep their data and their training settings beside a model too.
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("tekken.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tiktoken.model", "*.tiktoken"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json"),
)
SMALL_FILES = (
    *("config.json", "generation_config.json", *TOKENIZER_FILES),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
DESCRIPTIONS = (INDEX_FILE, STORE_FILE, ADAPTER_CONFIG)  # true only of the weights that they lie beside
_SAME_AS = {"kimi_k2": "deepseek_v3"}  # published with a copy of the other family's code


class Checkpoint:
    def __init__(self, folder: Path, files: dict[str, TensorFile] | None = None) -> None:
        """`files` stand for shards that may not be in the folder, so that only their headers can be used."""
        self.folder = folder
        self.config_values = read_json(folder / "config.json")  # as opened: the folder may move during a run
        self.config = make_config(self.config_values, str(folder / "config.json"))
        self.format = take_scheme(self.config) or _scheme_beside(folder, self.config)  # if it was published quantised
        self.store = _store_record(folder)
        self.is_readable = files is None
        self.files = {name: TensorFile(folder / name) for name in _shard_names(folder)} if files is None else files
        self.tensors: dict[str, StoredTensor] = {}
        for file in self.files.values():
            for name, tensor in file.tensors.items():
                if name in self.tensors:
                    raise PagemoeError(f"{name} is in both {self.tensors[name].file.path} and {file.file.path}")
                self.tensors[name] = tensor

    def generation_config(self) -> Any:
        path = self.folder / "generation_config.json"
        if not path.exists():
            return None
        values = read_json(path)
        try:
            with internals.quiet():
                return transformers.GenerationConfig.from_dict(values)
        except (ValueError, TypeError) as error:
            raise PagemoeError(f"{path} is not a valid generation config: {error}") from error

    def small_files(self) -> dict[str, bytes]:
        """The config, tokenizer and template files that travel with its weights, by name."""
        return {path.name: path.read_bytes() for path in small_files(self.folder)}

    def trains_adapter(self, module: str) -> bool:
        """Whether LoRA should train this projection: not if the format's own runtime would leave its adapter out."""
        return True


def usual_type(tensors: Iterable[StoredTensor]) -> torch.dtype | None:
    """The floating-point type that holds the most weights, leaving quantised types aside."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            sizes[tensor.dtype] += tensor.nbytes // tensor.dtype.itemsize
    return max(sizes, key=sizes.__getitem__, default=None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        values = json.loads(path.read_bytes())  # given bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise PagemoeError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise PagemoeError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise PagemoeError(f"{path} does not hold a JSON object")
    return values


def read_config(path: Path) -> Any:
    return make_config(read_json(path), str(path))


def make_config(values: dict[str, Any], origin: str) -> Any:
    kind = values.get("model_type")
    if isinstance(kind, str) and kind in _SAME_AS and kind not in transformers.CONFIG_MAPPING:
        kind = _SAME_AS[kind]
        values = values | {"model_type": kind}
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise PagemoeError(f"{origin} has model_type {kind!r}, which transformers {transformers.__version__} lacks")
    try:
        with internals.quiet():
            return transformers.CONFIG_MAPPING[kind].from_dict(json.loads(json.dumps(values), object_hook=_floats))
    except Exception as error:  # each config class validates in its own way
        raise PagemoeError(f"{origin} is not a valid {kind} config: {error}") from error


def _floats(values: dict[str, Any]) -> Any:
    """transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(values["__float__"]) if set(values) == {"__float__"} else values


def check_supported(config: PreTrainedConfig) -> None:
    """Raise unless pagemoe can page this model. Any declared quantisation is taken out of `config`."""
    take_scheme(config)
    experts = internals.stock_experts(internals.build_skeleton(config, torch.float32))
    if not experts:
        raise PagemoeError(
            f"{config.model_type} has no experts that pagemoe can page: it is a dense model, "
            "or does not use transformers' experts interface"
        )
    count = max(len(module.down_proj) for module in experts.values())
    top_k = vars(config.get_text_config()).get("num_experts_per_tok")
    if isinstance(top_k, int) and top_k > count:
        raise PagemoeError(f"num_experts_per_tok is {top_k}, but a layer has only {count} experts")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path, config: PreTrainedConfig | None = None) -> Any:
    """Of a checkpoint's `folder`, which for a GGUF is its file."""
    if folder.is_file():
        return Vocabulary(open_parts(folder)[0].metadata).tokenizer()
    if not has_tokenizer(folder):
        raise PagemoeError(f"{folder} has no tokenizer; copy tokenizer.json and tokenizer_config.json into it")
    try:
        with internals.quiet():
            config = config or read_config(folder / "config.json")
            return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exception
        raise PagemoeError(f"cannot load the tokenizer in {folder}: {error}") from error


def small_files(folder: Path, patterns: tuple[str, ...] = SMALL_FILES) -> list[Path]:
    """The config, tokenizer and template files that travel with a model's weights."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _scheme_beside(folder: Path, config: PreTrainedConfig) -> Scheme | None:
    for name, method in SETTINGS_FILES.items():
        if (folder / name).exists():
            return scheme_of(config.model_type, {"quant_method": method} | read_json(folder / name))
    return None


def _store_record(folder: Path) -> StoreRecord | None:
    path = folder / STORE_FILE
    return StoreRecord.parse(read_json(path), path) if path.exists() else None


def holds_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in (SINGLE_FILE, INDEX_FILE, STORE_FILE))


def listed_shards(folder: Path) -> list[str]:
    if store := _store_record(folder):
        return store.files
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    listed = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(n, str) and Path(n).name == n for n in listed.values()):
        raise PagemoeError(f"{folder / INDEX_FILE} needs a weight_map from tensor names to files in its folder")
    return sorted(set(listed.values()))


def _shard_names(folder: Path) -> list[str]:
    names = listed_shards(folder)
    for name in names:
        if not (folder / name).exists():
            raise PagemoeError(f"{folder / name} is missing; pagemoe reads weights from safetensors files only")
    return names
