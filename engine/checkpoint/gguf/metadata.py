"""A GGUF's metadata, read by type. A key that is missing or of the wrong kind raises by name."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pagemoe.checkpoint.gguf.header import Strings
from pagemoe.pager.errors import PagemoeError

MAX_SIZE = 1 << 24


class Metadata:
    """The keys that start with `prefix`. A getter without a default needs its key."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self.values, self.origin, self.prefix = values, origin, prefix

    def under(self, name: str) -> "Metadata":
        return Metadata(self.values, self.origin, f"{self.prefix}{name}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def fault(self, key: str, fault: str) -> PagemoeError:
        return PagemoeError(f"{self.prefix}{key} in {self.origin} {fault}")

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        """Some writers repeat a size for each layer."""
        value = self._get(key, default)
        if isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
            value = value[0].item()
        if type(value) is not int or not least <= value <= most:
            raise self.fault(key, f"must be one whole number from {least} to {most}")
        return value

    def sizes(self, key: str, count: int) -> list[int]:
        """One for each of `count` layers."""
        value = self._get(key, None)
        if not isinstance(value, np.ndarray):
            return [self.size(key)] * count
        found = self.array(key, "iub", count).astype(np.int64)
        if found.min() < 0 or found.max() > MAX_SIZE:
            raise self.fault(key, f"must hold whole numbers up to {MAX_SIZE}")
        return found.tolist()

    def number(self, key: str, default: float | None = None) -> float:
        """As it was written before it became an fp32: 1e-06, and not 9.99999997e-07."""
        value = self._get(key, default)
        if type(value) not in (int, float) or not math.isfinite(value) or abs(value) > 1e38:
            raise self.fault(key, "must be a finite number")
        return float(str(np.float32(value)))

    def flag(self, key: str, default: bool) -> bool:
        return self._typed(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, str, "a string")

    def strings(self, key: str) -> Strings:
        return self._typed(key, None, Strings, "an array of strings")

    def array(self, key: str, kinds: str, count: int) -> np.ndarray:
        """Its first `count` values, whose numpy kind must be one of `kinds`."""
        value = self._get(key, None)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in kinds or len(value) < count:
            raise self.fault(key, f"must be an array of {count} numbers")
        return value[:count]

    def _typed(self, key: str, default: Any, kind: type, wanted: str) -> Any:
        if not isinstance(value := self._get(key, default), kind):
            raise self.fault(key, f"must be {wanted}")
        return value

    def _get(self, key: str, default: Any) -> Any:
        if (value := self.values.get(self.prefix + key, default)) is None:
            raise self.fault(key, "is missing")
        return value
