"""The launches of real steps, compiled ahead of time. The interpreter accepts Python that the compiler does not.

Each launch is compiled for one architecture, in turn. PAGEMOE_TEST_ALL_KERNELS=1 compiles for all three, in minutes.
"""

import os
from itertools import cycle

import pytest
import torch
from block_support import MODELS
from fake_gpu import FakeGpu
from graph_support import build_on
from interpreter import compile_variant, variant
from kernel_cases import CASES, PUBLISHED
from triton.runtime.jit import JITFunction

from pagemoe.decode.describe.decoder import describe
from pagemoe.decode.graphs import lowering
from pagemoe.decode.graphs.attention import CacheLayer
from pagemoe.decode.graphs.device import CudaDevice
from pagemoe.decode.graphs.session import Session
from pagemoe.decode.graphs.steps import FullGraph
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.triton import mixers, paging, pointwise, products
from support import save_stock

pytestmark = pytest.mark.kernels
LEAST_SHARED_MEMORY = 99 << 10  # of a block, on consumer cards
EVERYTHING, CAPABILITIES = bool(os.environ.get("PAGEMOE_TEST_ALL_KERNELS")), (86, 89, 90)


class Listing(FakeGpu):
    tiles = CudaDevice.tiles

    def launch(self, kernel, grid, *arguments, **constants):
        self.variants.add(variant(kernel, arguments, constants))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


def launches_of(folder, **options):
    model = build_on(gpu := Listing(), folder, resident=5, dtype="bfloat16", **options)
    with model.pager.cache.in_use(), torch.no_grad():
        session = Session(model, describe(model), gpu)
        FullGraph(session.lowering, session._tables, 1, guess=True)
    return sorted(gpu.variants, key=lambda launch: (launch[0].__name__, str(launch[1:])))


def compiled(launches):
    for launch, capability in zip(launches, cycle(CAPABILITIES)):
        for each in CAPABILITIES if EVERYTHING else (capability,):
            binary = compile_variant(launch, each)
            assert binary.asm["cubin"].startswith(b"\x7fELF") and binary.metadata.shared <= LEAST_SHARED_MEMORY
            yield launch[0], binary.asm["ptx"]


def test_the_kernels_of_a_step_compile_and_move_their_bulk_in_wide_loads(small):
    launches = launches_of(small(hidden_size=256, moe_intermediate_size=128, head_dim=128, num_attention_heads=8))
    for kernel, ptx in compiled(launches):
        if kernel in (products.expert_kernel, mixers.attend_kernel, paging.pull_kernel):
            assert "ld.global.v4" in ptx and "ld.global.b16" not in ptx


def test_the_kernels_of_other_blocks_compile(tmp_path):
    names, launches = ("window-sinks-clamped-experts", "latent", "sandwich-heads-of-512"), []
    for name in MODELS if EVERYTHING else names:
        folder = save_stock(tmp_path / name, MODELS[name][0], **MODELS[name][1])
        if all(map(lowering.accepts, describe(build_on(FakeGpu(), folder)).blocks())):
            launches += launches_of(folder, **{"trainable": "lora"} if name == "latent" else {})
    states, table = torch.empty(2, 4096), torch.empty(2, 4, dtype=torch.int64)
    for back in (False, True):
        CacheLayer(gpu := Listing(), None, 0).move(states, table, 0, back=back)
        launches += gpu.variants
    if not EVERYTHING:  # the last of each has the most parts
        launches = list({(launch[0], launch[1]): launch for launch in launches}.values())
    modules = mixers, paging, pointwise, products
    defined = {k for module in modules for k in vars(module).values() if isinstance(k, JITFunction)}
    expected = {k for k in defined if k.__name__.endswith("_kernel")}
    assert {kernel for kernel, _ in compiled(launches)} == expected


def test_every_format_compiles():
    gpu, x = Listing(), torch.empty(1, 2048, dtype=torch.bfloat16)
    for format in (CASES | PUBLISHED).values():
        tensors = [torch.empty(spec.shape, dtype=spec.dtype) for spec in format.specs(128, 2048)]
        products.multiply(Matrix.of(format, tensors), x, x[:, :128], launch=gpu.launch)
    launches = sorted(gpu.variants, key=lambda launch: str(launch[1:]))
    assert len(launches) == len(CASES | PUBLISHED) <= len(list(compiled(launches)))
    assert compile_variant(launches[0], 75).asm["cubin"].startswith(b"\x7fELF")  # no FP8 or bf16 hardware
