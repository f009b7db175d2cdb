"""macOS has calls of its own for bypassing the cache and for syncing."""

import errno
import os
import sys

import pytest

from pagemoe.pager.files import DataFile, sync_folder, write_durably

fcntl = pytest.importorskip("fcntl")
F_NOCACHE, F_FULLFSYNC = 48, 51


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_NOCACHE", F_NOCACHE, raising=False)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, *request: made.append(request))
    monkeypatch.setattr(os, "fsync", lambda _: made.append("fsync"))
    return made


def test_weights_bypass_the_cache_and_need_no_alignment(calls, tmp_path):
    (tmp_path / "data").write_bytes(b"weights")
    file = DataFile.open(tmp_path / "data")
    assert (calls, file.direct, file.read(1, 5)) == ([(F_NOCACHE, 1)], False, b"eight")


def test_files_and_folders_are_flushed_through_the_drive_where_the_filesystem_can(calls, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    write_durably(tmp_path / "data", b"saved")
    sync_folder(tmp_path)
    monkeypatch.setattr(fcntl, "fcntl", unsupported)
    sync_folder(tmp_path)
    assert calls == [(F_FULLFSYNC,), (F_FULLFSYNC,), "fsync"]
