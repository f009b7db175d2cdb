"""What crosses the network. A message is one safetensors image; docs/remote-experts.md gives the protocol."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec, encode_header, parse_header
from pagemoe.units import GIB, KIB

VERSION = "1"
SERVICE = "/pagemoe.Experts/"
DESCRIBE, FORWARD, BACKWARD, DECODE = METHODS = "Describe", "Forward", "Backward", "Decode"
MAX_HEADER_BYTES, MAX_MESSAGE_BYTES = 64 * KIB, GIB
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_BF16_EXPONENT = 0x7F80  # all of its bits are set in an infinity or a NaN


class RemoteError(PagemoeError):
    """A call that failed. `status` is the name of a gRPC status code."""

    def __init__(self, status: str, reason: str) -> None:
        self.status = status
        super().__init__(reason)


def load_grpc() -> Any:
    try:
        import grpc
    except ImportError:
        raise PagemoeError("remote experts need gRPC; in your clone, run: pip install '.[remote]'") from None
    return grpc


@dataclass(frozen=True)
class Message:
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)

    def encode(self) -> bytes:
        parts, checksum = [_array(tensor).tobytes() for tensor in self.tensors.values()], 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        metadata = {"pagemoe_remote": VERSION, "crc32": f"{checksum:08x}", "fields": json.dumps(self.fields)}
        specs = {name: Spec.of(tensor) for name, tensor in self.tensors.items()}
        return b"".join((encode_header(specs, metadata, alignment=8), *parts))

    @classmethod
    def decode(cls, payload: bytes) -> "Message":
        """Raises a `PagemoeError` that says what is wrong with "it"."""
        length = int.from_bytes(payload[:8], "little")
        if length > min(MAX_HEADER_BYTES, len(payload) - 8):
            raise PagemoeError(f"it does not start with a safetensors header of at most {MAX_HEADER_BYTES} bytes")
        data = np.frombuffer(payload, np.uint8)[8 + length :]
        header = parse_header(payload[8 : 8 + length], len(data))
        if (version := header.metadata.get("pagemoe_remote")) != VERSION:
            raise PagemoeError(f"it has protocol version {version!r:.20}, and this pagemoe speaks {VERSION}")
        if header.metadata.get("crc32") != f"{zlib.crc32(data.data):08x}":
            raise PagemoeError("it does not match its checksum")
        try:
            fields = json.loads(header.metadata.get("fields", ""))
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise PagemoeError("its fields are not a JSON object")
        return cls({name: _tensor(data[header.offsets[name] :], spec) for name, spec in header.specs.items()}, fields)


def _array(tensor: Tensor) -> np.ndarray:
    """A CPU tensor's memory. Computing has just emptied the caches, and then each call into torch is dear."""
    return (tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _tensor(data: np.ndarray, spec: Spec) -> Tensor:
    """A copy, aligned as any other tensor is: BLAS picks its kernels by address."""
    if spec.dtype not in (*FLOATS, torch.int64):
        raise PagemoeError(f"it has a tensor of {spec.dtype}, which no call takes")
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    _array(tensor).reshape(-1).view(np.uint8)[:] = data[: spec.nbytes]
    return tensor


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A server's answer to `Describe`."""

    layers: Mapping[int, str] = field(default_factory=dict)  # the fingerprint of each
    model: str = ""  # for people
    max_tokens: int = 1
    top_k: int = 1

    def size_of(self, tokens: int, top_k: int) -> int:
        """A call's tokens, which count for more if each has more experts than the model's own do."""
        return max(tokens, -(-tokens * top_k // self.top_k))

    def tokens_per_call(self, top_k: int) -> int:
        return max(1, self.max_tokens * self.top_k // max(top_k, self.top_k))

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Offer":
        try:
            layers = {int(layer): str(fingerprint) for layer, fingerprint in fields["layers"].items()}
            limits = {name: max(1, int(fields[name])) for name in ("max_tokens", "top_k")}
            return cls(layers=layers, model=str(fields["model"])[:100], **limits)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise PagemoeError("it does not describe an expert server") from None


def all_finite(*tensors: Tensor) -> bool:
    return all(
        (_array(tensor) & _BF16_EXPONENT != _BF16_EXPONENT).all()
        if tensor.dtype == torch.bfloat16
        else np.isfinite(_array(tensor)).all()
        for tensor in tensors
    )
