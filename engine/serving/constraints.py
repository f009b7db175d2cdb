"""Constrained decoding: llguidance says which tokens may come next. Each sequence has a matcher of its own."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from pagemoe.chat.formats import ReplyFormat
from pagemoe.chat.grammar import Demands, Grammar
from pagemoe.chat.json_values import Json, Schema, dump, find_problem
from pagemoe.chat.messages import Tool
from pagemoe.pager.errors import PagemoeError
from pagemoe.units import KIB

if TYPE_CHECKING:  # it comes with the `serve` extra
    from llguidance import LLMatcher, LLTokenizer

SCHEMA_BYTES = 256 * KIB  # of all the schemas that one request enforces


class Constraint:
    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def forbidden(self, like: Tensor) -> Tensor:
        """A mask of the tokens that cannot come next, with the device and last dimension of `like`."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        return (allowed[: like.shape[-1]] == 0).to(like.device)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UnusableSchema(self._matcher.get_error())


class UnusableSchema(PagemoeError):
    def __init__(self, report: str) -> None:
        reason = report.strip().partition("\n")[0].rpartition("JSON schema: ")[2][:200]
        super().__init__(f"the schema cannot be enforced: {reason}")


class Vocabulary:
    """A tokenizer as llguidance sees it. That takes about a second to make, so it waits for its first use."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._size, self._end_tokens = tokenizer, size, end_tokens

    @cached_property
    def _tokens(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        try:
            size = max(self._size, len(self._tokenizer))
            return from_tokenizer(self._tokenizer, n_vocab=size, eos_token=sorted(self._end_tokens) or None)
        except ValueError as error:
            raise PagemoeError(f"this model's tokenizer does not say which bytes a token has: {error}") from error

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self._tokenizer.get_added_vocab()
        return {text: token for text, token in added.items() if self._tokens.is_special_token(token)}

    def prepare(self) -> None:
        _ = self._special

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def constrain(self, demands: Demands, form: ReplyFormat, prompt: str, template: str) -> Constraint:
        """For the reply to `prompt`. The model may think first, if its template knows of thoughts."""
        schemas = [demands.schema, *(tool["function"].get("parameters") for tool in demands.tools)]
        if len(dump(schemas).encode()) > SCHEMA_BYTES:
            raise PagemoeError(f"the schemas to enforce come to over {SCHEMA_BYTES // KIB} KiB")
        if problem := find_problem(schemas, 0):
            raise PagemoeError(problem.replace("the record", "a schema"))
        opened = form.open_thought(prompt)
        thought = opened or next((each for each in form.thoughts if each.opens.strip() in template), None)
        if thought is not None and not thought.resumes and prompt.rstrip().endswith(thought.closes):
            thought = None  # thinking is off

        def compiled(demands: Demands) -> Constraint:
            return self._compile(Grammar(form, self._special).write(demands, thought, thinking=opened is not None))

        try:
            return compiled(demands)
        except PagemoeError:
            return compiled(replace(demands, tools=[self._enforceable(tool, form) for tool in demands.tools]))

    def _enforceable(self, tool: Tool, form: ReplyFormat) -> Tool:
        """A tool that is not `strict` is held only to its parameters' names and types, if to no more."""
        function = tool["function"]
        try:
            grammar = Grammar(form, self._special).write(Demands(tools=[tool], must_call=True), None, thinking=False)
            self._compile(grammar)
        except PagemoeError as error:
            if function.get("strict"):
                raise PagemoeError(f"the tool {function['name'][:60]!r} is strict, but {error}") from None
            return tool | {"function": function | {"parameters": _outline(function.get("parameters"))}}
        return tool

    def _compile(self, grammar: str) -> Constraint:
        from llguidance import LLMatcher

        constraint = Constraint(LLMatcher(self._tokens, grammar, log_level=0))
        constraint.forbidden(torch.empty(1))  # raises for a schema that is unknown, too large or never satisfied
        return constraint


def _outline(parameters: object) -> Json:
    schema = Schema(parameters)
    properties = {key: {"type": sorted(node.kinds)} if node.kinds else {} for key, node in schema.properties.items()}
    required = schema.node.get("required")
    required = [key for key in properties if isinstance(required, list) and key in required]
    return {"type": "object", "properties": properties, "required": required}
