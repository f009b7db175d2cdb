import itertools

import pytest
import torch
from gguf_support import TEMPLATE, write, write_gguf
from training_support import cli

import pagemoe
from pagemoe.checkpoint.byte_tokenizer import byte_tokenizer
from pagemoe.checkpoint.folder import load_tokenizer
from pagemoe.checkpoint.gguf.tokenizer import _SPLITTINGS
from pagemoe.pager.errors import PagemoeError

TEXTS = (
    "I'LL pay 1234567 dollars,  he's said...\n\n  camelCase/HTTPServer\r\n",
    "  naïve cafe\u0301 Привет 你好\uff0c世界123 こんにちは 한국어 \U0001f600!!  ",
    "<think>a<|im_end|> b\tx=1;y+=2 ",
)


def tokenizer_file(path, tokens, types, **keys):
    keys |= {"tokens": tokens, "token_type": types}
    return write(path, "llama", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})


def byte_level(path, pre):
    """Every pair of bytes in the texts merges, so that a split in another place gives other tokens."""
    plain = byte_tokenizer()
    spelled = [plain.tokenize(text) for text in TEXTS]
    pairs = list(dict.fromkeys(pair for own in spelled for pair in itertools.pairwise(own)))
    tokens = [*plain.convert_ids_to_tokens(list(range(256))), *map("".join, pairs), "<think>", "<|im_end|>"]
    keys = {"model": "gpt2", "pre": pre, "merges": list(map(" ".join, pairs)), "add_bos_token": False}
    return tokenizer_file(path, tokens, [1] * (len(tokens) - 2) + [4, 3], **keys)


def sentence_piece(path):
    pieces = ["▁", "a", "b", "c", "ab", "bc", "▁a", "▁▁", "▁abc"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [0.0] * 259 + [-9.0, -9.0, -9.0, -9.0, -2.0, -1.0, -3.0, -5.0, -4.0]
    keys = {"model": "llama", "scores": scores, "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}
    return tokenizer_file(path, tokens, [2, 3, 3] + [6] * 256 + [1] * len(pieces), **keys)


@pytest.mark.parametrize("pre", [*_SPLITTINGS, "sentencepiece"])
def test_text_is_split_as_llama_cpp_splits_it(tmp_path, pre):
    llama_cpp = pytest.importorskip("llama_cpp", reason="needs llama-cpp-python")
    path = sentence_piece(tmp_path / "v.gguf") if pre == "sentencepiece" else byte_level(tmp_path / "v.gguf", pre)
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    tokenizer = load_tokenizer(path)
    for text in (*TEXTS, "abc  abc</s>ab"):
        if pre in ("gpt-4o", "kanana2", "tekken", "kimi-k2"):  # llama.cpp simplifies these patterns' combining marks
            text = text.replace("\u0301", "")
        assert tokenizer.encode(text) == peer.tokenize(text.encode(), add_bos=True, special=True), text


def test_splits_come_before_merges_and_marked_tokens_stay_whole(tmp_path):
    digits = {pre: load_tokenizer(byte_level(tmp_path / pre, pre)).tokenize("1234567") for pre in ("qwen2", "glm4")}
    assert digits == {"qwen2": list("1234567"), "glm4": ["12", "3", "45", "6", "7"]}
    tokenizer = load_tokenizer(tmp_path / "qwen2")
    assert tokenizer.tokenize(TEXTS[2])[:3] == ["<think>", "a", "<|im_end|>"]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == list(TEXTS)
    assert tokenizer.decode(tokenizer.encode("<think>a<|im_end|>"), skip_special_tokens=True) == "<think>a"
    with pytest.raises(PagemoeError, match=r"tokenizer.ggml.pre in .* 'bloom'"):
        load_tokenizer(byte_level(tmp_path / "bloom", "bloom"))


def test_sentencepiece_joins_the_best_scored_pieces_first_and_falls_back_to_bytes(tmp_path):
    tokenizer = load_tokenizer(sentence_piece(tmp_path / "v.gguf"))
    ids = tokenizer.encode("abc cabcé")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "▁abc", "▁", "c", "a", "bc", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc cabcé"


def test_the_template_the_end_tokens_and_the_sampling_settings_come_from_the_file(tmp_path):
    def edit(metadata, _):
        metadata["tokenizer.ggml.tokens"][270], metadata["tokenizer.ggml.token_type"][270] = "<|im_end|>", 3
        metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 280}

    path, _ = write_gguf(tmp_path / "model.gguf", types=None, edit=edit)
    settings = pagemoe.build_paged(path, "cpu").generation_config
    assert (settings.eos_token_id, settings.temperature, settings.top_k) == ([256, 280, 270], 0.6, 20)
    assert pagemoe.load_tokenizer(path).chat_template == TEMPLATE
    found = cli("generate", path, "--prompt", "the", "--max-new-tokens", 2, "--json").json
    assert found["prompt_tokens"] == len("user: ") + 2 + len("assistant: ")


def test_a_file_with_no_tokenizer_runs_on_token_ids(tmp_path):
    path, stock = write_gguf(
        tmp_path / "m.gguf", types=None, edit=lambda m, _: m.update({"tokenizer.ggml.model": "none"})
    )
    ids, settings = torch.tensor([[5, 6]]), {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(pagemoe.build_paged(path, "cpu").generate(ids, **settings), stock.generate(ids, **settings))
    assert "has no tokenizer" in cli("generate", path, "--prompt", "x").refusal
