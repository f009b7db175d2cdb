"""The tokenizer, chat template and generation settings that a GGUF describes. It splits text as llama.cpp does."""

from typing import Any, NamedTuple

import numpy as np
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from pagemoe.checkpoint.gguf.metadata import Metadata
from pagemoe.pager.errors import PagemoeError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"
_LONGEST_PIECE = 256  # of a SentencePiece vocabulary, whose merges are found by cutting each piece every way
_ROLES = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
# A file names one end token, and a chat model may use several. gpt-oss's <|end|> only ends a message.
_ENDINGS = frozenset(
    {"<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|return|>", "<|call|>", "</s>"}
    | {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[EOT]", "[EOS]"}
)
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: str, marks: str = "") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(ending: str, digits: str, after_symbols: str, without: str = "") -> str:
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|{_BLANKS}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary is not merged from its bytes
    adds_bos: bool = False  # unless the file says


_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 olmo mpt gigachat": _Splitting((_GPT2,)),
        "refact starcoder smollm": _Splitting((r"\p{N}", _GPT2)),
        "qwen2 deepseek-r1-qwen megrez": _Splitting((_words(r"\p{N}"),)),
        "qwen35": _Splitting((_words(r"\p{N}", r"\p{M}"),)),
        "dbrx smaug-bpe chatglm-bpe": _Splitting((_words(r"\p{N}{1,3}"),)),
        "glm4 glm5": _Splitting((_words(r"\p{N}{1,3}"),), whole_words=True),
        "llama3 llama-v3 llama-bpe": _Splitting((_words(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True),
        "gpt-4o kanana2": _Splitting((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}", r"\r\n/"),)),
        "tekken": _Splitting((_cased_words("", r"\p{N}", r"\r\n/"),), whole_words=True, adds_bos=True),
        "kimi-k2": _Splitting(
            (r"\p{Han}+|" + _cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}", r"\r\n", r"&&[^\p{Han}]"),)
        ),
        "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
        "deepseek-llm": _Splitting(
            (
                r"[\r\n]",
                r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{1d400}-\x{1dfff}]]+",
                "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
                r"\s+$",
                _CJK,
                r"\p{N}+",
            )
        ),
        "deepseek-v3": _Splitting(
            (
                r"\p{N}{1,3}",
                "[\u4e00-\u9fa5\u3040-\u30ff]+",
                r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
            )
        ),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._keys = metadata, metadata.under("tokenizer.ggml")
        self.kind = self._keys.text("model", "none")
        self.present = self.kind not in ("none", "no_vocab")
        self.size = len(self._keys.strings("tokens")) if self.present else 0

    def token_ids(self) -> dict[str, int | None]:
        """Under the names that a config gives them."""
        return {f"{role}_token_id": self._id(_ROLES[role]) for role in ("bos", "eos", "pad")}

    def generation_settings(self) -> dict[str, Any]:
        sampling = self._metadata.under("general.sampling")
        settings: dict[str, Any] = {name: sampling.number(key) for name, key in _SAMPLING.items() if key in sampling}
        if "top_k" in sampling:
            settings["top_k"] = max(0, sampling.size("top_k", least=-1))
        if settings.get("temperature", 1) <= 0:
            settings = {name: value for name, value in settings.items() if name == "repetition_penalty"}
        if settings.keys() - {"repetition_penalty"}:
            settings["do_sample"] = True
        ends = [self._id(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        ends += [index for index, token in self._marked(self._tokens()) if token in _ENDINGS]
        ids = list(dict.fromkeys(index for index in ends if index is not None))
        return settings | self.token_ids() | {"eos_token_id": ids or None}

    def tokenizer(self) -> Any:
        if not self.present:
            raise PagemoeError(f"{self._keys.origin} has no tokenizer; from Python, build_paged runs it on token ids")
        if self.kind not in ("gpt2", "llama", "gemma4"):
            raise self._keys.fault("model", f"is {self.kind[:40]!r}; pagemoe reads gpt2, llama and gemma4 tokenizers")
        tokens = self._tokens()
        roles = {f"{role}_token": tokens[i] for role, key in _ROLES.items() if (i := self._id(key)) is not None}
        try:
            backend = self._backend(tokens, roles)
        except PagemoeError:
            raise
        except Exception as error:  # the tokenizers library raises bare Exception
            raise PagemoeError(f"the tokenizer in {self._keys.origin} is damaged: {str(error)!r:.200}") from error
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=self._templates(), clean_up_tokenization_spaces=False, **roles
        )

    def _backend(self, tokens: list[str], roles: dict[str, str]) -> Tokenizer:
        ids = {token: index for index, token in enumerate(tokens)}
        if self.kind == "gpt2":
            splitting = self._splitting()
            backend, adds_bos = _byte_level(ids, self._merges(), splitting), splitting.adds_bos
        else:
            merges = self._merges() if self.kind == "gemma4" else self._merges_by_score(tokens, ids)
            prefixed = self._keys.flag("add_space_prefix", self.kind == "llama")
            backend, adds_bos = _with_byte_fallback(ids, merges, roles.get("unk_token"), prefixed), True
        types = self._types()
        marked = [(token, bool(types[index] != _USER_DEFINED)) for index, token in self._marked(tokens) if token]
        backend.add_tokens([AddedToken(token, special=special, normalized=False) for token, special in marked])
        first = roles.get("bos_token") if self._keys.flag("add_bos_token", adds_bos) else None
        last = roles.get("eos_token") if self._keys.flag("add_eos_token", False) else None
        around = {name: token for name, token in (("bos", first), ("eos", last)) if token}
        if around:
            backend.post_processor = processors.TemplateProcessing(
                single=["bos"] * bool(first) + ["$A"] + ["eos"] * bool(last),
                special_tokens=[{"id": name, "ids": [ids[t]], "tokens": [t]} for name, t in around.items()],
            )
        return backend

    def _splitting(self) -> _Splitting:
        name = self._keys.text("pre", "default")
        if name not in _SPLITTINGS:
            raise self._keys.fault("pre", f"is {name[:40]!r}, a way of splitting text that pagemoe does not know")
        return _SPLITTINGS[name]

    def _merges(self) -> list[tuple[str, str]]:
        merges = self._keys.strings("merges").decode()
        return [(merge[:cut], merge[cut + 1 :]) for merge in merges if (cut := merge.find(" ", 1)) > 0]

    def _merges_by_score(self, tokens: list[str], ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the piece with the best score."""
        order = np.argsort(-self._keys.array("scores", "f", self.size), kind="stable")
        pieces = (tokens[index] for index in order[self._types()[order] == _NORMAL].tolist())
        cuts = ((piece[:n], piece[n:]) for piece in pieces for n in range(1, len(piece[:_LONGEST_PIECE])))
        return [(left, right) for left, right in cuts if left in ids and right in ids]

    def _templates(self) -> str | dict[str, str] | None:
        keys = self._metadata.under("tokenizer")
        default = keys.text("chat_template", "") or None
        names = keys.strings("chat_templates").decode() if "chat_templates" in keys else []
        named = {name: keys.text(f"chat_template.{name}") for name in names if name.isidentifier()}
        return named | ({"default": default} if default else {}) if named else default

    def _tokens(self) -> list[str]:
        return self._keys.strings("tokens").decode() if self.present else []

    def _types(self) -> np.ndarray:
        known = self.present and "token_type" in self._keys
        return self._keys.array("token_type", "iu", self.size) if known else np.full(self.size, _NORMAL)

    def _marked(self, tokens: list[str]) -> list[tuple[int, str]]:
        """The tokens that are matched whole in a text."""
        found = np.flatnonzero(np.isin(self._types(), (_UNKNOWN, _CONTROL, _USER_DEFINED)))
        return [(index, tokens[index]) for index in found.tolist()]

    def _id(self, key: str) -> int | None:
        """Like llama.cpp, it takes an id outside the vocabulary to mean that there is no such token."""
        index = self._keys.size(key, -1, least=-1, most=1 << 32)
        return index if 0 <= index < self.size else None


def _byte_level(ids: dict[str, int], merges: list[tuple[str, str]], splitting: _Splitting) -> Tokenizer:
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _with_byte_fallback(
    ids: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, prefixed: bool
) -> Tokenizer:
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if prefixed else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    strip = [decoders.Strip(" ", 1, 0)] if prefixed else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend
