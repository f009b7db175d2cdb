"""Turning a refusal into a command that works."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from pagemoe.pager.errors import CorrectedData, PlanError


def with_fitting_command(error: PlanError, arguments: Sequence[str]) -> str:
    if not error.fix:
        return error.reason
    return f"{error.reason}; this fits: {_changed(list(arguments), error.fix)}"


def with_continuing_command(error: CorrectedData, arguments: Sequence[str]) -> str:
    words = _without(list(arguments), "--out", takes_value=True)
    if error.source in words:
        words[words.index(error.source)] = error.run
    else:  # a --config file names it
        words.insert(1, error.run)
    words = _without(words, "--epochs", takes_value=True)
    command = _changed(words, {**error.settings, "resume": False})
    return f"{error.reason}; this continues from its weights, with a new optimiser state: {command}"


def _changed(words: list[str], settings: Mapping[str, Any]) -> str:
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        words = _without(words, flag, takes_value=not isinstance(value, bool))
        words += [flag] * value if isinstance(value, bool) else [flag, str(value)]
    return shlex.join(["pagemoe", *words])


def _without(words: list[str], flag: str, *, takes_value: bool) -> list[str]:
    while flag in words:
        at = words.index(flag)
        words = words[:at] + words[at + 1 + takes_value :]
    return [word for word in words if not word.startswith(flag + "=")]
