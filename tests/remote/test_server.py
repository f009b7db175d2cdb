"""What a server refuses, and that it then carries on."""

import json
import re
import shutil
import socket
import subprocess
import zlib
from pathlib import Path

import grpc
import pytest
import safetensors.torch
import torch
from remote_support import Server, random_inputs, raw_call
from training_support import build, cli

from pagemoe import RemoteExpert
from pagemoe.pager.errors import PagemoeError

(HIDDEN,) = (tensor.detach() for tensor in random_inputs((3, 32)))
SECRET = "correct-horse"


def payload(version="1", fields=None, **changes):
    """A call to expert 0.2, written by the safetensors library as the manual describes it."""
    tensors = {"hidden": HIDDEN, "index": torch.full((3, 1), 2), "weights": torch.ones(3, 1)} | changes
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    plain = safetensors.torch.save(tensors)
    checksum = zlib.crc32(plain[8 + int.from_bytes(plain[:8], "little") :])
    metadata = {"pagemoe_remote": version, "crc32": f"{checksum:08x}", "fields": json.dumps(fields or {"layer": 0})}
    return safetensors.torch.save(tensors, metadata)


def tokens(count, top_k=1):
    routing = {"index": torch.arange(top_k).repeat(count, 1), "weights": torch.ones(count, top_k)}
    return payload(hidden=torch.ones(count, 32), **routing)


REFUSALS = {
    "unknown layer": ("Forward", payload(fields={"layer": 2}), "NOT_FOUND", "only layers 0-1"),
    "odd layer": ("Forward", payload(fields={"layer": [0]}), "NOT_FOUND", "not served"),
    "unknown expert": ("Forward", payload(index=torch.full((3, 1), 8)), "NOT_FOUND", "experts 0 to 7"),
    "other weights": ("Forward", payload(fields={"layer": 0, "fingerprint": "0"}), "FAILED_PRECONDITION", "weights"),
    "width": ("Forward", payload(hidden=torch.ones(3, 31)), "INVALID_ARGUMENT", "[3, 32], not [3, 31]"),
    "flat index": ("Forward", payload(index=torch.ones(3).long()), "INVALID_ARGUMENT", "index must be"),
    "dtype": ("Forward", payload(hidden=HIDDEN.long()), "INVALID_ARGUMENT", "not torch.int64"),
    "fp8": ("Forward", payload(hidden=HIDDEN.to(torch.float8_e5m2)), "INVALID_ARGUMENT", "no call takes"),
    "no dy": ("Backward", payload(), "INVALID_ARGUMENT", "takes the tensors"),
    "short dy": ("Backward", payload(dy=torch.ones(2, 32)), "INVALID_ARGUMENT", "dy must have shape"),
    "repeats": (
        "Decode",
        payload(hidden=HIDDEN[:1], index=torch.ones(1, 2).long(), weights=None),
        "INVALID_ARGUMENT",
        "distinct",
    ),
    "empty": ("Forward", b"", "INVALID_ARGUMENT", "corrupt"),
    "garbage": ("Describe", b"\x80\x04not safetensors", "INVALID_ARGUMENT", "corrupt"),
    "truncated": ("Forward", payload()[:-5], "INVALID_ARGUMENT", "truncated"),
    "flipped bit": ("Forward", payload()[:-1] + b"\1", "INVALID_ARGUMENT", "checksum"),
    "fields": ("Forward", payload(fields=[1]), "INVALID_ARGUMENT", "JSON object"),
    "version": ("Forward", payload(version="2"), "INVALID_ARGUMENT", "protocol version '2'"),
    "tokens": ("Forward", tokens(65), "RESOURCE_EXHAUSTED", "limit is 64"),
    "choices": ("Forward", tokens(33, top_k=4), "RESOURCE_EXHAUSTED", "limit is 64"),
    "oversized": ("Forward", tokens(4096), "RESOURCE_EXHAUSTED", "larger than max"),
    "method": ("Train", payload(), "UNIMPLEMENTED", "not found"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_call_gets_a_clear_status_and_the_server_carries_on(steady, local, name):
    method, request, status, cause = REFUSALS[name]
    with pytest.raises(grpc.RpcError) as caught:
        raw_call(steady.address, method, request)
    assert caught.value.code().name == status and cause in caught.value.details()
    reply = safetensors.torch.load(raw_call(steady.address, "Forward", payload()))
    torch.testing.assert_close(reply, {"output": local("0.2", HIDDEN)})
    assert "Traceback" not in steady.log


@pytest.mark.parametrize(
    ("uid", "shape", "cause"),
    [("5.0", (3, 32), "NOT_FOUND"), ("0.0", (3, 8), "INVALID_ARGUMENT"), ("0.0", (9999, 32), "RESOURCE_EXHAUSTED")],
)
def test_a_remote_expert_passes_the_status_on(steady, uid, shape, cause):
    with pytest.raises(PagemoeError, match=f"expert {uid} at {steady.address}: {cause}"):
        RemoteExpert(uid, steady.address)(torch.ones(shape))


def test_only_the_token_is_admitted_and_a_signal_stops_the_server(tiny, steady, local, monkeypatch):
    with Server(tiny, environment={"PAGEMOE_REMOTE_TOKEN": SECRET}) as server:
        for token in (None, "wrong", SECRET[:-1]):
            with pytest.raises(PagemoeError, match="UNAUTHENTICATED: the token is missing or wrong"):
                RemoteExpert("0.2", server.address, token=token)(HIDDEN)
        with pytest.raises(PagemoeError, match="UNAUTHENTICATED"):
            build(tiny, remote=[steady.address, server.address])
        torch.testing.assert_close(RemoteExpert("0.2", server.address, token=SECRET)(HIDDEN), local("0.2", HIDDEN))
        monkeypatch.setenv("PAGEMOE_REMOTE_TOKEN", SECRET)
        assert build(tiny, remote=[server.address]).pager.cache.elsewhere == {0, 1}
        server.process.terminate()
        server.process.join(60)
        assert server.process.exitcode == 0 and "Stopped after 1 calls" in server.log and SECRET not in server.log


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_needs_a_certificate_that_the_client_trusts(tiny, local, tmp_path, monkeypatch):
    for name in ("own", "other"):
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=experts"
        files = f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(f"{make} {files}".split(), cwd=tmp_path, check=True, capture_output=True)
    with Server(tiny, "--tls-cert", tmp_path / "own.pem", "--tls-key", tmp_path / "own.key") as server:
        monkeypatch.setenv("PAGEMOE_REMOTE_CA", str(tmp_path / "other.pem"))
        for address in (server.address, server.address.removeprefix("tls://")):
            with pytest.raises(PagemoeError, match="UNAVAILABLE"):
                RemoteExpert("0.2", address)(HIDDEN)
        monkeypatch.setenv("PAGEMOE_REMOTE_CA", str(tmp_path / "own.key"))
        with pytest.raises(PagemoeError, match="PEM file of certificates"):
            RemoteExpert("0.2", server.address)
        monkeypatch.setenv("PAGEMOE_REMOTE_CA", str(tmp_path / "own.pem"))
        torch.testing.assert_close(RemoteExpert("0.2", server.address)(HIDDEN), local("0.2", HIDDEN))
    mixed = "--tls-cert", tmp_path / "own.pem", "--tls-key", tmp_path / "other.key"
    assert "certificate and its plain key" in cli("serve-experts", tmp_path / "absent", "--port", 0, *mixed).refusal


def test_a_server_that_cannot_start_says_why_in_one_line(tiny, tmp_path):
    def refusal(source, *words):
        return cli("serve-experts", source, "--device", "cpu", "--port", 0, *words).refusal

    absent = tmp_path / "absent"  # so that nothing could listen even if a check failed
    assert "set PAGEMOE_REMOTE_TOKEN" in refusal(absent, "--host", "0.0.0.0")
    assert "set PAGEMOE_REMOTE_TOKEN" in refusal(absent, "--host", "::", "--token", "")
    assert "both --tls-cert and --tls-key" in refusal(absent, "--tls-key", "key.pem")
    assert "rising range" in refusal(absent, "--layers", "3-1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(absent, "--port", taken.getsockname()[1])
    assert "layers with experts: 0 to 1" in refusal(tiny, "--layers", "1-2")
    assert "at most 1.00 GiB" in refusal(tiny, "--max-context", 10**8)
    assert re.search("this fits: .* --max-context 512$", refusal(tiny, "--device-memory", "2MiB"))


def test_the_manuals_examples_run(steady, tiny, granite):
    page = (Path(__file__).resolve().parents[2] / "docs" / "remote-experts.md").read_text(encoding="utf-8")
    examples = "\n".join(re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    code = re.sub(r'"[\w.-]+:7470"', repr(steady.address), examples).replace(granite, tiny.as_posix())
    assert "7470" not in code and "RemoteMixture" in code
    exec(code.replace("1024", "32"), {})
