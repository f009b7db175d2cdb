"""Sizes and slot counts as people write them."""

import re

from pagemoe.pager.errors import PagemoeError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_NUMBER = r"\s*(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})\s*"


def parse_size(name: str, size: int | str | None) -> int | None:
    """Bytes from `8GiB`, `8G` (the same), `8GB` (decimal) or a plain count."""
    if size is None:
        return None
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(ib|i|b)?|b)?\s*", str(size), re.IGNORECASE | re.ASCII)
    if match is None:
        raise PagemoeError(f"{name} must be a size such as 8GiB or 500MiB, not {size!r}")
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def parse_resident(resident: int | str, experts: int) -> int:
    """Slots from a count or a percentage of `experts`. At least one, and no more than there are experts."""
    match = re.fullmatch(_NUMBER + r"(%?)\s*", str(resident), re.ASCII)
    if match and match[2] and 0 < float(match[1]) <= 100:
        return max(1, int(experts * float(match[1]) / 100))
    if match and not match[2] and match[1].isdigit() and int(match[1]) > 0:
        return min(int(match[1]), experts)
    raise PagemoeError(f"resident must be a count of at least 1 or a percentage such as 25%, not {resident!r}")


def format_size(size: float) -> str:
    for unit, name in ((GIB << 10, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.{2 if size < 10 * unit else 1 if size < 100 * unit else 0}f} {name}"
    return f"{size:.0f} B"
