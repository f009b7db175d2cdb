"""The errors for problems that a user can fix."""

from collections.abc import Mapping
from typing import Any

NOT_FINITE = "the model's logits are not finite; try `pagemoe verify`, or another --dtype"


class PagemoeError(ValueError):
    """Bad input, a damaged file or an impossible request. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))  # it may quote another library


class PlanError(PagemoeError):
    """A request that does not fit in memory or on disk. `fix` holds settings under which it would, if any do."""

    def __init__(self, reason: str, fix: Mapping[str, Any]) -> None:
        self.reason, self.fix = reason, fix
        advice = ", ".join(f"{name}={value!r}" for name, value in fix.items())
        super().__init__(f"{reason}; it fits with {advice}" if fix else reason)
