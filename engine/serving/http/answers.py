"""What the APIs' answers have in common: each is built from an exchange's events, as a stream or whole."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator

from pagemoe.chat.json_values import Json
from pagemoe.serving.http.exchange import Exchange
from pagemoe.serving.http.protocol import Refusal
from pagemoe.serving.sequence import Event


class Answer(ABC):
    """`begin`, `add` for each event, then `end`, give the stream's events. After them, `whole` gives the answer."""

    def __init__(self, exchange: Exchange, model: str) -> None:
        self.exchange, self.model, self.created = exchange, model, int(time.time())

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def add(self, index: int, event: Event) -> Iterator[Json]: ...

    @abstractmethod
    def end(self) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """What a stream sends in a long silence."""

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def failure(self, refusal: Refusal) -> str:
        """An error, once the stream has begun."""
        return self.frame(self.error(refusal))

    def closing(self) -> str:
        return ""

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return refusal.body


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
