"""Compile what the engine launches, for a GPU that is not there, and print a line of JSON for each binary.

Usage: compile_child.py some|all CAPABILITY...
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget

from pagemoe.experts.executors import tiled_check
from pagemoe.experts.maths import ExpertMaths
from pagemoe.kernels import backends, selfcheck
from pagemoe.kernels.rounding import Operand
from pagemoe.quant.formats import BlockFp8, Int4, Int8, Mxfp4
from pagemoe.training import fused
from pagemoe.training.change import Change

CPU, BF16 = torch.device("cpu"), torch.bfloat16
SWIGLU = ExpertMaths(first="gate_up_proj", last="down_proj")
LORA = replace(SWIGLU, lora_scale=2.0)
OTHERS = [
    *((maths, dtype, dtype, True) for maths in (SWIGLU, LORA) for dtype in backends.DTYPES),
    (SWIGLU, BF16, torch.float32, False),
    (SWIGLU, torch.float32, BF16, False),
    (replace(SWIGLU, transposed=True, activation=F.gelu), BF16, BF16, True),
    *((LORA.with_format(format), BF16, BF16, False) for format in (Int8(), Int4(), Mxfp4(), BlockFp8((128, 128)))),
]


def launches_of(maths, *rest):
    found = []
    backends.launch, selfcheck.assert_near = (
        lambda *arguments, **options: found.append((arguments, options)),
        lambda *_, **__: 0,
    )
    tiled_check._compare(tiled_check.Kind(maths, CPU, *rest))
    return found


def update_launches(dtype, mirror):
    def operand(shape=(32, 256), dtype=dtype):
        return Operand(torch.ones(shape, dtype=dtype), torch.float32, CPU, ())

    found, weight = [], operand()
    backends.launch = lambda *arguments, **options: found.append((arguments, options))
    weight.mirror, group = mirror and operand(dtype=mirror).rows, fused._CHECK_GROUP
    fused.adamw([Change(weight, operand(), {"exp_avg": operand(), "exp_avg_sq": operand()}, 1)], group | {"eps": 0.1})
    state = {"row_var": operand((32, 1), torch.float32), "col_var": operand((1, 256), torch.float32)}
    vector = Change(operand((256,)), operand((256,)), {"variance": operand((256,), torch.float32)}, 1)
    for change in (Change(weight, operand(), state, 1), vector)[: 1 if mirror is None else 2]:
        fused.adafactor([change], group | {"eps": (None, 0.1)})
    return found


def main(extent, *capabilities):
    launches = launches_of(SWIGLU, BF16, BF16, False)
    if extent == "all":
        launches += [launch for kind in OTHERS for launch in launches_of(*kind)]
    else:
        _, _, _, gate_gradient, outer, _, _, squares, _ = launches
        gate = launches_of(LORA.with_format(Int4()), BF16, BF16, True)[1]  # quantised, biased and adapted too
        launches = [gate_gradient, gate, outer, squares]
    launches += update_launches(BF16, None)
    mirrored = update_launches(torch.float32, torch.float16)
    for number, capability in enumerate(map(int, capabilities)):
        # Triton keeps its target by device, so each capability is a device of its own.
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda device=capability: device,
                get_current_stream=lambda _: 0,
                get_current_target=lambda target=capability: GPUTarget("cuda", target, 32),
            )
        )
        for (kernel, grid, *arguments), options in launches + (mirrored if extent == "all" or not number else []):
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            record = {"name": binary.name, "capability": capability, "shared": binary.metadata.shared}
            record["magic"] = binary.asm["cubin"][1:4].decode()
            record["uses"] = sorted(set(re.findall(r"mma\.sync|wgmma|cp\.async|atom\.", binary.asm["ptx"])))
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
