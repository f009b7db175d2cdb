"""Running the tests that are marked `stand_in`, one at a time, in a process that has the device."""

import contextlib
import functools
import gc
import io
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
from training_support import forkserver

from stand_in import runtime, streams

_installed = False


def delegate(item):
    """Unless this is the child, have the child set up and run this test."""
    if not _installed:
        item.fixturenames = ["private_cache"]  # the fork server may start now, and its children keep this environment
        item.runtest = functools.partial(_ask_child, item)


@functools.cache
def _child():
    return ProcessPoolExecutor(1, forkserver(), _start)


def _ask_child(item):
    try:
        status, output = _child().submit(_run, f"{item.path}::{item.nodeid.partition('::')[2]}").result()
    except BrokenProcessPool:
        _child.cache_clear()  # so that a crash fails only this test
        raise
    if status or "1 passed" not in output:
        pytest.fail(output, pytrace=False)


def _start():
    global _installed
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    runtime.install()
    _installed = True
    gc.freeze()  # or each collection would walk all that the imports made


def _run(test):
    gc.collect()  # the last test's models unpin their memory
    streams.synchronize()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main([test, "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder}/tests"])
    return int(status), output.getvalue()
