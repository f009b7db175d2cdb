"""The GGUF reader against files that llama.cpp wrote. See docs/benchmarks.md.

It needs llama.cpp's source folder, which llama-cpp-python's source package holds as vendor/llama.cpp.
"""

import argparse
import logging
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from common import print_table, run_cases, scratch

import pagemoe

_END_OF_TEXT = "\n__ggml_vocab_test__\n"


def convert(folder: Path, target: Path, **options: bool) -> Path:
    """In fp32, and without the vocabulary, since the converter takes only tokenizers that it has seen."""
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    converter = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    no_mtp = "linear_attention" in (folder / "config.json").read_text()  # these have no prediction layer
    with mock.patch.multiple(converter, set_vocab=converter._set_vocab_none, no_mtp=no_mtp), torch.inference_mode():
        converter(folder, gguf.LlamaFileType.ALL_F32, target, **options).write()
    return target


@torch.no_grad()
def differences(folder: Path, work: Path) -> list[object]:
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
    expected, files = stock(ids).logits, [convert(folder, work / "plain.gguf")]
    try:
        files.append(convert(folder, work / "fused.gguf", fuse_gate_up_exps=True, fuse_qkv=True))
    except ValueError:  # llama.cpp fuses no experts of this architecture
        files.append(convert(folder, work / "fused.gguf", fuse_qkv=True))
    model = pagemoe.build_paged(files[0], "cpu", dtype="float32")
    model.save_pretrained(work / "export")
    for path in folder.glob("tokenizer.json"):  # Gemma's converter counts its tokens
        shutil.copy(path, work / "export")
    files.append(convert(work / "export", work / "again.gguf"))
    found = (pagemoe.build_paged(path, "cpu", dtype="float32", trainable=None)(ids).logits for path in files)
    return [stock.config.model_type, *(float((own - expected).abs().max() / expected.abs().max()) for own in found)]


def checkpoints(options: argparse.Namespace) -> None:
    """the largest error of a logit, as a share of stock transformers' largest logit"""

    def row(folder: Path) -> list[object]:
        with scratch() as work:
            return differences(folder, work)

    rows = map(row, options.checkpoints)
    print_table(["Model", "Converted", "With fused tensors", "Exported, then converted again"], rows)


def vocabularies(options: argparse.Namespace) -> None:
    """the texts of llama.cpp's own tokenizer tests that get the tokens it expects"""
    from pagemoe.checkpoint.folder import load_tokenizer  # not before llama.cpp's own `gguf` is on the path
    from pagemoe.pager.errors import PagemoeError

    rows = []
    for inputs in sorted(options.llama_cpp.glob("models/ggml-vocab-*.gguf.inp")):
        name = inputs.name.removeprefix("ggml-vocab-").removesuffix(".gguf.inp")
        expected = [list(map(int, line.split())) for line in inputs.with_suffix(".out").read_text().splitlines()]
        texts = inputs.read_bytes().decode().split(_END_OF_TEXT)[: len(expected)]
        try:
            found = load_tokenizer(inputs.with_suffix(""))(texts, add_special_tokens=False).input_ids
        except PagemoeError:
            rows.append([name, "refused"])
        else:
            rows.append([name, f"{sum(a == b for a, b in zip(found, expected, strict=True))} of {len(texts)}"])
    print_table(["Vocabulary", "Texts"], rows)


def set_up(options: argparse.Namespace) -> None:
    sys.path[:0] = map(str, (options.llama_cpp, options.llama_cpp / "gguf-py"))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source folder")
    parser.add_argument("--checkpoints", type=Path, nargs="*", default=[], help="folders of small, dense models")
    run_cases(parser, checkpoints, vocabularies, set_up=set_up)
