"""Compiling kernels, and keeping their machine code on disk."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from pagemoe.kernels.cpu import native
from pagemoe.kernels.matrix import cpu_kernels


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_anchor", SimpleNamespace(stats=SimpleNamespace(cache_path=tmp_path / "cache")))
    return tmp_path / "cache"


def times(factor):
    """Six times `factor`, and whether that had to be compiled."""
    task, functions = np.array([6]), {"scale": (lambda task, *_: task.store(task.field(0) * factor), 3)}
    with mock.patch.object(native, "_parse", wraps=native._parse) as parse:
        cpu_kernels().on_threads(native.compile_functions(functions)["scale"], task, 1)
    return task[0], any("scale" in call.args[0] for call in parse.call_args_list)


def test_only_new_code_is_compiled(folder):
    assert [times(7), times(7), times(8)] == [(42, True), (42, False), (48, True)]


@pytest.mark.parametrize("damage", [lambda kept: b"", lambda kept: kept[:-9], lambda kept: kept[:99] + kept[100:]])
def test_a_damaged_file_is_replaced(folder, damage):
    times(7)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [times(7), times(7)] == [(42, True), (42, False)]


def test_a_folder_that_cannot_be_written_costs_only_the_compiling(folder):
    folder.touch()
    assert [times(7), times(7)] == [(42, True), (42, True)]
