"""Triton decides at import whether to interpret, so each use of it gets a process of its own.

Usage: triton_child.py multiply|compile FOLDER
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from pagemoe.kernels.matrix import Matrix, cuda_kernel_passes
from pagemoe.kernels.triton import products as cuda
from pagemoe.quant import codes
from pagemoe.quant.formats import format_named

POINTERS = {
    codes.INT8: ("*i8", "*fp32"),
    codes.INT4: ("*u8", "*i32"),
    codes.MXFP4: ("*u8", "*u8"),
    codes.FP8: ("*u8", "*fp32"),
}


def multiply(folder):
    """Each file's product, by the kernel as the engine gets it: after its check."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for path in list(folder.iterdir()):
        given = load_file(path, device=str(device))
        format = format_named(path.name.partition("-")[0], tuple(given["block"].tolist()))
        assert cuda_kernel_passes(format, device)
        y = cuda.multiply(Matrix(given["data"], given["scales"], format), given["x"])
        save_file({"y": y.cpu()}, folder / f"{path.name}.out")


def compile_for_a_gpu(folder):
    import triton
    from triton.backends.compiler import GPUTarget

    for kind, (data, scales) in POINTERS.items():
        constants = {"COLUMNS": 2880, "BLOCK_ROWS": 128, "BLOCK_COLUMNS": 128, "KIND": kind, **cuda.TILE}
        arguments = {"x": "*fp32", "data": data, "scales": scales, "y": "*fp32", "rows": "i32"}
        signature = arguments | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(cuda.multiply_kernel, signature, constants)
        (folder / f"{kind}.cubin").write_bytes(triton.compile(source, target=GPUTarget("cuda", 75, 32)).asm["cubin"])


if __name__ == "__main__":
    {"multiply": multiply, "compile": compile_for_a_gpu}[sys.argv[1]](Path(sys.argv[2]))
