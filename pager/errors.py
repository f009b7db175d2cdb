"""The errors for problems that a user can fix."""

from collections.abc import Mapping
from typing import Any

NOT_FINITE = "the model's logits are not finite; try `pagemoe verify`, or another --dtype"


class PagemoeError(ValueError):
    """Bad input, a damaged file or an impossible request. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines()))  # it may quote another library


class CorrectedData(PagemoeError):
    """A run cannot resume, since its data now gives other tokens. Training can go on with `run` as the source."""

    def __init__(self, reason: str, source: str, run: str, settings: Mapping[str, Any]) -> None:
        self.reason, self.source, self.run, self.settings = reason, source, run, settings
        super().__init__(f"{reason}; to continue, give that run as SOURCE and choose a new --out")


class PlanError(PagemoeError):
    """A request that does not fit in memory or on disk. `fix` holds settings under which it would, if any do."""

    def __init__(self, reason: str, fix: Mapping[str, Any]) -> None:
        self.reason, self.fix = reason, fix
        advice = ", ".join(f"{name}={value!r}" for name, value in fix.items())
        super().__init__(f"{reason}; it fits with {advice}" if fix else reason)
