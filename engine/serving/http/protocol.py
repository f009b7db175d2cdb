"""Request bodies, and OpenAI's for completions. Each option is honoured, or cannot change the answer, or is refused."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from pagemoe.chat.json_values import Json, present
from pagemoe.pager.errors import PagemoeError

MOST_CHOICES, MOST_MESSAGES, MOST_TOOLS, MOST_STOPS, STOP_CHARACTERS = 16, 4096, 256, 16, 256
MOST_LOGPROBS = 20
_IGNORED = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
_ONLY_AT_DEFAULT = {"best_of": "1", "modalities": '["text"]', "suffix": '""', "verbosity": '"medium"'}


class Refusal(PagemoeError):
    """An answer in OpenAI's error shape."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Fields(BaseModel):
    """Null means the same as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return present(given) if isinstance(given, dict) else given


class Body(Fields):
    """A whole request, in any of the APIs."""

    model_config = ConfigDict(extra="allow")  # `parse` judges the extras
    ignored: ClassVar[tuple[str, ...]] = _IGNORED
    only_at_default: ClassVar[dict[str, str]] = {}  # and the JSON of that default, in which false is not 0

    model: str | None = None
    stream: bool = False


def _listed(value: Any) -> Any:
    """One string, or one list of tokens, as a list of one."""
    alone = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if alone else value


Count = Annotated[int, Field(ge=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(max_length=STOP_CHARACTERS)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Top = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class _StreamOptions(Fields):
    include_usage: bool = False


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "json_schema" and not isinstance(self.json_schema.get("schema"), dict):
            raise ValueError("json_schema needs a `schema`, which is an object")
        return self

    @property
    def wanted(self) -> Json | None:
        """The schema that the answer must fit."""
        return {"json_object": {"type": "object"}, "json_schema": self.json_schema.get("schema")}.get(self.type)


class _SharedOptions(Body):
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream_options: _StreamOptions = _StreamOptions()
    stop: Annotated[list[_Stop], BeforeValidator(_listed), Field(max_length=MOST_STOPS)] = []
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: _Share | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: _Share | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]] = {}


class ChatRequest(_SharedOptions):
    """Messages and tools stay as they were sent, for the chat package to read."""

    only_at_default: ClassVar[dict[str, str]] = _ONLY_AT_DEFAULT

    messages: list[Json] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    tools: list[Json] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    functions: list[Json] = Field([], max_length=MOST_TOOLS)  # these two are the older spelling
    function_call: Literal["auto", "none"] | Json | None = None
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat()
    logprobs: bool = False
    top_logprobs: _Top = 0
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if isinstance(self.function_call or self.tool_choice, dict) and self.forced_name is None:
            raise ValueError('tool_choice must look like {"type": "function", "function": {"name": "..."}}')
        self.parallel_tool_calls &= bool(self.tools) or not self.functions
        return self

    @property
    def forced_name(self) -> str | None:
        choice = self.function_call or self.tool_choice
        function = choice.get("function", choice) if isinstance(choice, dict) else None
        return function["name"] if isinstance(function, dict) and isinstance(function.get("name"), str) else None

    @classmethod
    def translated(cls, **fields: Any) -> Self:
        """From the fields of another API's request."""
        with _refusing():
            return cls.model_validate(fields)


class CompletionRequest(_SharedOptions):
    only_at_default: ClassVar[dict[str, str]] = _ONLY_AT_DEFAULT | {
        "response_format": '{"type": "text"}',
        "top_logprobs": "0",
    }

    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        BeforeValidator(_listed),
        Field(min_length=1, max_length=MOST_CHOICES),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    echo: bool = False
    logprobs: Annotated[_Top | None, BeforeValidator(lambda given: None if given is False else given)] = None


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    with _refusing():
        request = kind.model_validate_json(body)
    for name, value in (request.model_extra or {}).items():
        if name not in kind.ignored and json.dumps(value) != kind.only_at_default.get(name):
            default = f", except as {kind.only_at_default[name]}" if name in kind.only_at_default else ""
            message = f"{name[:100]} is not supported{default}"
            raise Refusal(400, message, code="unsupported_parameter", param=name[:100])
    return request


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:100]
        message = first["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{param or 'the body'}: {message}", code=first["type"], param=param or None) from None
