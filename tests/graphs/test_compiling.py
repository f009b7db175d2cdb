"""The launches of a real step, compiled ahead of time. The interpreter accepts Python that the compiler does not."""

import pytest
import torch
from fake_gpu import FakeGpu
from graph_support import build_on
from interpreter import compile_variant, variant
from kernel_cases import CASES
from triton.runtime.jit import JITFunction

from pagemoe.decode.graphs.device import CudaDevice
from pagemoe.decode.graphs.device_page_table import DevicePageTable
from pagemoe.decode.graphs.segments import Segments
from pagemoe.decode.graphs.steps import FullGraph
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.triton import layer as cuda_layer
from pagemoe.kernels.triton import paging as cuda_paging
from pagemoe.kernels.triton import products as cuda

pytestmark = pytest.mark.kernels
LEAST_SHARED_MEMORY = 99 << 10  # of a block, on consumer cards


class Listing(FakeGpu):
    tiles = CudaDevice.tiles

    def launch(self, kernel, grid, *arguments, **constants):
        self.variants.add(variant(kernel, arguments, constants))


def launches_of(folder, **options):
    model = build_on(gpu := Listing(), folder, **options)
    with model.pager.cache.in_use(), torch.no_grad():
        segments = Segments(model, gpu)
        FullGraph(segments, DevicePageTable(model.pager, gpu, model.device, len(segments.addresses)), 1, guess=True)
    return gpu.variants


@pytest.fixture(scope="module")
def launches(small):
    folder = small(hidden_size=256, moe_intermediate_size=128, head_dim=128, num_attention_heads=8)
    return launches_of(folder, resident=5, dtype="bfloat16")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_of_a_step_compile_and_move_their_bulk_in_wide_loads(launches, capability):
    defined = {k for module in (cuda_layer, cuda_paging) for k in vars(module).values() if isinstance(k, JITFunction)}
    assert {launch[0] for launch in launches} == {k for k in defined if k.__name__[0] != "_"} | {cuda.expert_kernel}
    one_of_each = {launch[0]: launch for launch in sorted(launches, key=lambda launch: str(launch[1:]))}.values()
    for launch in launches if capability == 80 else one_of_each:
        compiled = compile_variant(launch, capability)
        assert compiled.asm["cubin"].startswith(b"\x7fELF") and compiled.metadata.shared <= LEAST_SHARED_MEMORY
        if launch[0] in (cuda.expert_kernel, cuda_layer.attend_kernel, cuda_paging.pull_kernel):
            assert "ld.global.v4" in compiled.asm["ptx"] and "ld.global.b16" not in compiled.asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["int8", "int4", "mxfp4", "fp8"])
def test_quantised_experts_compile(name, capability):
    format, tiles = CASES[name], CudaDevice.tiles
    data, scales = (torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in format.specs(1536, 2048))
    shape = {"SHARING": 8, "GATED": True, "ROWS": 768, "TILE_ROWS": tiles.rows, "TILE_COLUMNS": tiles.columns}
    buffers = [torch.empty(1, dtype=dtype) for dtype in (torch.int64, torch.bfloat16, torch.float32)]
    launch = variant(cuda.expert_kernel, buffers, shape | cuda.describe(Matrix(data, scales, format)))
    assert compile_variant(launch, capability).asm["cubin"].startswith(b"\x7fELF")
