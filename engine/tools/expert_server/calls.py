"""A request as a server takes it: checked in full before any of it is computed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.routing import Routing
from pagemoe.pager.errors import PagemoeError
from pagemoe.remote.wire import BACKWARD, DECODE, FLOATS, FORWARD, Message, Offer, RemoteError

_TENSORS = {
    FORWARD: ("hidden", "index", "weights"),
    BACKWARD: ("hidden", "index", "weights", "dy"),
    DECODE: ("hidden", "index"),
}


@dataclass(frozen=True, kw_only=True)
class Call:
    method: str
    layer: ExpertLayer
    tensors: Mapping[str, Tensor]
    ahead: list[int]  # experts that the next layer will probably want
    size: int  # in tokens


def read_call(method: str, payload: bytes, offer: Offer, layers: Mapping[int, ExpertLayer]) -> Call:
    message = read_message(payload)
    index = message.fields.get("layer")
    if type(index) is not int or index not in offer.layers:
        raise RemoteError("NOT_FOUND", f"layer {index!r:.20} is not served here, only {layer_range(offer.layers)}")
    if message.fields.get("fingerprint", offer.layers[index]) != offer.layers[index]:
        raise RemoteError("FAILED_PRECONDITION", f"this server holds other weights for layer {index}")
    layer, tensors = layers[index], message.tensors
    _check_shapes(method, layer, tensors)
    size = offer.size_of(*tensors["index"].shape)
    if size > offer.max_tokens:
        raise RemoteError("RESOURCE_EXHAUSTED", f"the call has {size} tokens, and the limit is {offer.max_tokens}")
    _check_experts(method, layer, tensors["index"])
    return Call(method=method, layer=layer, tensors=tensors, ahead=_ahead(layer, message.fields), size=size)


def read_message(payload: bytes) -> Message:
    try:
        return Message.decode(payload)
    except PagemoeError as error:
        raise RemoteError("INVALID_ARGUMENT", f"the request is corrupt: {error!s:.200}") from None


def layer_range(layers: Mapping[int, Any]) -> str:
    return f"layers {min(layers)}-{max(layers)}" if len(layers) > 1 else f"layer {min(layers)}"


def _check_shapes(method: str, layer: ExpertLayer, tensors: Mapping[str, Tensor]) -> None:
    if tensors.keys() != set(_TENSORS[method]):
        raise RemoteError("INVALID_ARGUMENT", f"{method} takes the tensors {', '.join(_TENSORS[method])}")
    hidden, index = tensors["hidden"], tensors["index"]
    if index.dim() != 2 or not 0 < index.shape[1] <= layer.count:
        raise RemoteError("INVALID_ARGUMENT", f"index must be [tokens, 1 to {layer.count}], not {list(index.shape)}")
    tokens, top_k = 1 if method == DECODE else index.shape[0], index.shape[1]
    wanted = {
        "hidden": ((tokens, layer.input_size), FLOATS[:1] if method == DECODE else FLOATS),
        "index": ((tokens, top_k), (torch.int64,)),
        "weights": ((tokens, top_k), FLOATS),
        "dy": ((tokens, layer.output_size), (hidden.dtype,)),
    }
    for name, tensor in tensors.items():
        shape, dtypes = wanted[name]
        if tensor.shape != shape:
            raise RemoteError("INVALID_ARGUMENT", f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise RemoteError("INVALID_ARGUMENT", f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def _check_experts(method: str, layer: ExpertLayer, index: Tensor) -> None:
    try:
        routing = Routing(index, layer.count)
    except PagemoeError:
        raise RemoteError("NOT_FOUND", f"layer {layer.index} has only the experts 0 to {layer.count - 1}") from None
    if method == DECODE and len(routing.experts) != routing.top_k:
        raise RemoteError("INVALID_ARGUMENT", f"{DECODE} takes distinct experts")


def _ahead(layer: ExpertLayer, fields: Mapping[str, Any]) -> list[int]:
    """It is only a hint, so what makes no sense is passed over."""
    hint = fields.get("ahead")
    if layer.next is None or not isinstance(hint, list):
        return []
    return list(dict.fromkeys(expert for expert in hint if type(expert) is int and 0 <= expert < layer.next.count))
