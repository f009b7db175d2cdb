"""The queue, on a server in this process that computes only when the test says so."""

import os
import shutil
from contextlib import contextmanager

import pytest
import torch
from remote_support import local_experts, wait_until

from pagemoe.remote import requests
from pagemoe.remote.connection import Connection, PendingCall
from pagemoe.remote.settings import Listening
from pagemoe.remote.wire import RemoteError
from pagemoe.tools.expert_server.hosting import host
from pagemoe.tools.expert_server.server import ExpertServer
from support import assert_same_bits, random_routing


class Bench:
    def __init__(self, hosted, server):
        self.pager, self.server, self.connection = hosted.pager, server, Connection(str(server.address))

    def queue(self, *work):
        calls = []
        for request in work:
            waiting = len(self.server.backlog) + 1
            calls.append(PendingCall(self.connection, request, 60))
            wait_until(lambda waiting=waiting: len(self.server.backlog) == waiting)
        return calls

    def run(self, *work):
        calls = self.queue(*work)
        while len(self.server.backlog):
            self.server.step(0)
        return [call.result().tensors for call in calls]


@contextmanager
def serving(folder, max_queue=64, **options):
    hosted = host(folder, device="cpu", **options)
    server = ExpertServer(hosted, Listening(port=0, max_queue=max_queue))
    try:
        yield Bench(hosted, server)
    finally:
        server.close()
        hosted.pager.close()


def forward(tokens, width=32, layer=0):
    return requests.forward({"layer": layer}, *random_routing(tokens, 8, 2, width, seed=tokens))


def backward(tokens, width=32):
    inputs = random_routing(tokens, 8, 2, width, seed=tokens)
    return requests.backward({"layer": 0}, *inputs, inputs[0].cos())


@pytest.mark.parametrize(("model", "width"), [("tiny", 32), ("tiny_bf16", 32), ("wide", 1024)])
def test_concurrent_calls_share_one_read_of_each_expert_and_keep_their_bits(request, model, width):
    hidden, index, _ = random_routing(1, 8, 3, width)
    work = [
        *(make(n, width) for make in (forward, backward) for n in (1, 3, 37)),
        requests.decode({"layer": 0}, hidden, index),
    ]
    with serving(request.getfixturevalue(model), resident=1) as bench:
        bench.pager.cache.weights.evict_all()
        before, together = bench.pager.stats().misses, bench.run(*work)
        assert (bench.server.calls, bench.server.batches) == (7, 1)
        assert bench.pager.stats().misses - before == 8
        assert_same_bits(together, [bench.run(each)[0] for each in work])
        assert bench.pager.stats().misses > 24


def test_decoding_works_on_a_server_without_the_kernel(tiny):
    hidden, index, _ = random_routing(1, 8, 3, 32)
    with serving(tiny) as bench:
        (reply,) = bench.run(requests.decode({"layer": 1, "ahead": [99, "x"]}, hidden, index))
    torch.testing.assert_close(reply["rows"], torch.cat([local_experts(tiny)(f"1.{e}", hidden) for e in index[0]]))


def test_a_batch_is_of_one_layer_and_within_the_planned_tokens(tiny):
    with serving(tiny, max_context=16) as bench:
        calls = bench.queue(forward(10), forward(2, layer=1), forward(9), forward(6))
        bench.server.step(0)
        assert calls[0].result() and calls[3].result() and len(bench.server.backlog) == 2


def test_a_full_queue_refuses_and_cancelled_calls_are_never_computed(tiny):
    with serving(tiny, max_queue=2) as bench:
        late, kept = bench.queue(forward(1), forward(2))
        with pytest.raises(RemoteError, match="RESOURCE_EXHAUSTED: the server's queue is full: it holds 2 calls"):
            bench.connection.call(forward(3))
        late.cancel()
        wait_until(lambda: not bench.server.backlog._entries[0].wanted())
        bench.server.step(0)
        assert kept.result() and bench.server.calls == 1


def test_the_queue_is_limited_in_bytes_too(tiny):
    with serving(tiny) as bench:
        bench.queue(backward(4096), backward(4095))
        with pytest.raises(RemoteError, match=r"queue is full: it holds 64 calls or 2\.\d+ MiB"):
            bench.connection.call(backward(4094))


def test_a_server_outlives_a_failed_read(tiny, tmp_path, caplog):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    with serving(path.parent, resident=1) as bench:
        expected, whole, status = bench.run(forward(9)), path.read_bytes(), path.stat()
        os.truncate(path, 100)
        with pytest.raises(RemoteError, match="INTERNAL") as caught:
            bench.run(forward(9))
        assert str(path) in caplog.text and str(path) not in str(caught.value)
        path.write_bytes(whole)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert_same_bits(bench.run(forward(9)), expected)


def test_a_server_plans_and_loads_only_its_own_layers(wide):
    with serving(wide, layers=range(1, 3)) as bench:
        assert sorted(bench.pager.cache.weights.table.slot_of) == [(layer, e) for layer in (1, 2) for e in range(8)]
        assert bench.pager.stats().slots == 16
