"""A GGUF model, opened for reading in place. Only its headers are read."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.folder import Checkpoint, make_config
from pagemoe.checkpoint.gguf.config import config_values
from pagemoe.checkpoint.gguf.container import Opener, open_parts, tensors_of
from pagemoe.checkpoint.gguf.layout import Layout
from pagemoe.checkpoint.gguf.tokenizer import Vocabulary
from pagemoe.checkpoint.gguf.weights import Finder, open_gguf
from pagemoe.checkpoint.stored import StoredModel
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile


class GgufCheckpoint(Checkpoint):
    """Its `folder` is the path of its first file, and its `tensors` have the file's names and bytes."""

    def __init__(self, path: Path, opener: Opener = DataFile.open) -> None:
        parts = open_parts(path, opener)
        self.folder, self.format, self.store = parts[0].file.path, None, None
        self.is_readable = opener == DataFile.open
        self.files = {f"part {number}": part for number, part in enumerate(parts, 1)}  # they may be renamed
        self.weights = tensors_of(parts)
        self.tensors = {name: tensor.stored for name, tensor in self.weights.items()}
        values: dict[str, Any] = config_values(parts[0].metadata, self.weights) | {"dtype": self._dtype()}
        self.vocabulary = Vocabulary(parts[0].metadata)
        if self.vocabulary.size > values["vocab_size"]:
            raise PagemoeError(f"{path} has {self.vocabulary.size} tokens, but only {values['vocab_size']} embeddings")
        self.config = make_config(values | self.vocabulary.token_ids(), str(path))
        self.config_values = json.loads(self.config.to_json_string())
        self.layout = Layout(self.config, self.weights)
        self._blocks = parts[0].metadata.size(f"{self.layout.architecture}.block_count")

    def stored(self, skeleton: transformers.PreTrainedModel, *, in_phase: bool) -> StoredModel:
        return open_gguf(skeleton, Finder(self.folder, self.weights, self.layout, self._blocks), in_phase=in_phase)

    def generation_config(self) -> Any:
        try:
            with internals.quiet():
                return transformers.GenerationConfig.from_dict(self.vocabulary.generation_settings())
        except (ValueError, TypeError) as error:
            raise PagemoeError(f"{self.folder} has sampling settings that are not valid: {error}") from error

    def small_files(self) -> dict[str, bytes]:
        files = {"config.json": json.dumps(self.config_values, indent=2).encode()}
        files["generation_config.json"] = self.generation_config().to_json_string().encode()
        if not self.vocabulary.present:
            return files
        with tempfile.TemporaryDirectory() as folder:
            self.vocabulary.tokenizer().save_pretrained(folder, save_jinja_files=False)
            return files | {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def trains_adapter(self, module: str) -> bool:
        return self.layout.adapts(module)

    def _dtype(self) -> str:
        """That of the experts, or bf16 around quantised ones."""
        experts = (t for name, t in self.weights.items() if name.endswith("_exps.weight"))
        dtypes = {torch.bfloat16 if tensor.format else tensor.dtype for tensor in experts}
        return str(dtypes.pop() if len(dtypes) == 1 else torch.bfloat16).removeprefix("torch.")
