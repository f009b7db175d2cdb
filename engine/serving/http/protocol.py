"""OpenAI's request bodies. Each option is honoured, or cannot change the answer, or is refused."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from pagemoe.pager.errors import PagemoeError

MOST_CHOICES, MOST_MESSAGES, MOST_TOOLS, MOST_STOPS, STOP_CHARACTERS = 16, 4096, 256, 16, 256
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
_ONLY_AT_DEFAULT = {  # and the JSON of that default, in which false is not 0
    "best_of": "1",
    "logprobs": "false",
    "modalities": '["text"]',
    "response_format": '{"type": "text"}',
    "suffix": '""',
    "top_logprobs": "0",
    "verbosity": '"medium"',
}


class Refusal(PagemoeError):
    """An answer in OpenAI's error shape."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Object(BaseModel):
    """Null means the same as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError("a call's arguments must be JSON") from None


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Tools stay as they were sent, since the template prints them."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool must look like {"type": "function", "function": {"name": "..."}}')
    if function.get("strict"):
        raise ValueError("strict is not supported, since nothing holds the model to the schema")
    return tool


def _listed(value: Any) -> Any:
    """One string, or one list of tokens, as a list of one."""
    alone = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if alone else value


class _Function(_Object):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed)]  # templates expect the object, not its JSON


class _ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        self.role = "system" if self.role == "developer" else self.role
        self.tool_calls = self.tool_calls or None
        return self


class _StreamOptions(_Object):
    include_usage: bool = False


_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(max_length=STOP_CHARACTERS)]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _SharedOptions(_Object):
    model_config = ConfigDict(extra="allow")  # `parse` judges the extras

    model: str | None = None
    max_tokens: _Count | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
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
    messages: list[_Message] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    max_completion_tokens: _Count | None = None
    tools: list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionRequest(_SharedOptions):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        BeforeValidator(_listed),
        Field(min_length=1, max_length=MOST_CHOICES),
    ]
    max_tokens: _Count | None = 16
    echo: bool = False


Parsed = TypeVar("Parsed", bound=_SharedOptions)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:100]
        message = first["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{param or 'the body'}: {message}", code=first["type"], param=param or None) from None
    for name, value in (request.model_extra or {}).items():
        if name not in _IGNORED and json.dumps(value) != _ONLY_AT_DEFAULT.get(name):
            default = f", except as {_ONLY_AT_DEFAULT[name]}" if name in _ONLY_AT_DEFAULT else ""
            message = f"{name[:100]} is not supported{default}"
            raise Refusal(400, message, code="unsupported_parameter", param=name[:100])
    return request
