"""The three calls that compute, as a client makes them. They mirror `ExpertLayer.forward`, `backward` and `decode`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pagemoe.pager.header import Spec
from pagemoe.remote.connection import Request
from pagemoe.remote.wire import BACKWARD, DECODE, FORWARD, Message


def forward(fields: Mapping[str, Any], hidden: Tensor, index: Tensor, weights: Tensor) -> Request:
    message = Message({"hidden": hidden, "index": index.long(), "weights": weights}, fields)
    return Request(FORWARD, message, {"output": Spec.of(hidden)})


def backward(fields: Mapping[str, Any], hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor) -> Request:
    message = Message({"hidden": hidden, "index": index.long(), "weights": weights, "dy": dy.to(hidden.dtype)}, fields)
    return Request(BACKWARD, message, {"d_hidden": Spec.of(hidden), "d_weights": Spec.of(weights)})


def decode(fields: Mapping[str, Any], hidden: Tensor, index: Tensor) -> Request:
    rows = Spec((index.shape[1], hidden.shape[1]), torch.float32)
    return Request(DECODE, Message({"hidden": hidden, "index": index}, fields), {"rows": rows})
