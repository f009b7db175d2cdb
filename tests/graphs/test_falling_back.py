"""What the graphs must leave to transformers, and what happens when one is wrong."""

from unittest import mock

import pytest
import torch
from fake_gpu import FakeGpu
from graph_support import assert_pool_is_sound, build_on, module_passes, save_small
from quant_support import run, step, tokens
from training_support import cli

from pagemoe.decode.graphs import device
from pagemoe.decode.graphs.lowering import Lowering
from pagemoe.decode.paths import path_of
from pagemoe.kernels import backends
from pagemoe.kernels.triton import paging as cuda_paging
from pagemoe.kernels.triton import pointwise
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile
from pagemoe.serving.scheduler import Limits, Scheduler
from support import assert_within, load_stock

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("error:.*decoding falls back")]
TOLERANCE = 2e-5


class Faulty(FakeGpu):
    def __init__(self, kernel, **wrong):
        super().__init__()
        self._kernel, self._wrong = kernel, wrong

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants | (self._wrong if kernel is self._kernel else {}))


class NeverWaits(FakeGpu):
    """The first stream's waits are put off until the end of the graph."""

    def wait(self, event):
        if self._stream:
            super().wait(event)
        else:
            self._late = event

    def _record(self, work):
        return super()._record(lambda: (work(), "_late" in vars(self) and FakeGpu.wait(self, vars(self).pop("_late"))))


class ReplaysNothing(FakeGpu):
    def capture(self, work):
        super().capture(work)
        return lambda: None


def reads_on_the_host(monkeypatch):
    def finish(self, x, original=Lowering.finish):
        self.program.call(lambda y: y.add_(0 * y.sum().item()), self.solid(x))
        return original(self, x)

    monkeypatch.setattr(Lowering, "finish", finish)
    return FakeGpu()


class RefusesToLaunch(FakeGpu):
    """With the message that torch gives."""

    def launch(self, *arguments, **constants):
        raise RuntimeError(
            "CUDA error: operation not permitted when stream is capturing\n"
            "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
            "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
        )


FAULTS = {
    "a short pull": (lambda _: Faulty(cuda_paging.pull_kernel, WORDS=4096), "differ"),
    "a race": (lambda _: NeverWaits(), "differ"),
    "an empty graph": (lambda _: ReplaysNothing(), "differ"),
    "a host read": (reads_on_the_host, "item needs the host"),
    "an error of CUDA's": (lambda _: RefusesToLaunch(), "not permitted when stream is capturing"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_graph_is_dropped_with_one_warning_and_harms_nothing(small, monkeypatch, fault):
    make, cause = FAULTS[fault]
    folder = small(num_experts=2) if fault == "a race" else small()  # with two experts, every guess is right
    model, ids = build_on(make(monkeypatch), folder, resident=3), tokens(7)
    with pytest.warns(UserWarning, match=f"failed the check.*{cause}") as warned:
        found = run(model, ids, [4, 1, 1, 1])[0]
    assert len(warned) == 1 and path_of(model).name == "modules" and cause in path_of(model).words
    assert_within(found, step(load_stock(folder), ids)[0], TOLERANCE)
    assert_pool_is_sound(model)


def test_ending_a_broken_capture_does_not_hide_what_broke_it():
    with mock.patch.object(torch.cuda, "CUDAGraph") as graph, pytest.raises(ZeroDivisionError):
        graph().capture_end.side_effect = RuntimeError("CUDA error: operation failed due to a previous error")
        device._record(lambda: 1 / 0, None)
    graph().capture_end.assert_called_once()


def test_a_sound_graph_passes_in_a_model_that_magnifies_rounding(small):
    """From end to end, two sound computations of the real Granite in bf16 can differ by a tenth."""
    model = build_on(FakeGpu(), small("mixtral", num_hidden_layers=6, initializer_range=0.4), dtype="bfloat16")
    model.graph_decoding.prepare(model)
    assert path_of(model).name == "graph"


def test_a_block_whose_kernel_is_wrong_is_captured_as_its_stock_module(small):
    model, ids = build_on(Faulty(pointwise.route_kernel, RENORMALISE=False), small(), resident=3), tokens(6)
    with module_passes(model, 1):
        found = run(model, ids, [4, 1, 1])[0]
    assert path_of(model).name == "graph" and path_of(model).stock == ("Qwen3MoeSparseMoeBlock",)
    assert_within(found, step(load_stock(small()), ids)[0], TOLERANCE)


UNFIT = {
    "changes with the length": ("qwen3_moe", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}),
    "reference dispatch": ("qwen3_moe", {}, {"dispatch": "rectangle"}),
    "dtype": ("qwen3_moe", {}, {"dtype": torch.float64}),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_model_that_no_graph_fits_says_why_and_still_decodes(tmp_path, reason):
    family, changes, options = UNFIT[reason]
    folder = save_small(tmp_path, family, **changes)
    model = build_on(gpu := FakeGpu(), folder, **options)
    assert_within(run(model, tokens(5), [3, 1, 1])[0].float(), step(load_stock(folder), tokens(5))[0], TOLERANCE)
    assert path_of(model).name == "modules" and reason in path_of(model).words and not gpu.variants


def test_triton_can_be_turned_off(small, monkeypatch):
    monkeypatch.setenv("PAGEMOE_TRITON", "0")
    model = build_on(gpu := FakeGpu(), small())
    run(model, tokens(3), [2, 1])
    assert "PAGEMOE_TRITON" in path_of(model).words and not gpu.variants
    assert not backends.runs_triton.__wrapped__(torch.device("cuda", 0))


def test_a_hook_a_new_weight_and_an_unusual_mask_are_all_honoured(small):
    (model, stock), ids = (build_on(FakeGpu(), small(), resident="100%"), load_stock(small())), tokens(6)
    caches = [step(each, ids[:, :2])[1] for each in (model, stock)]

    def agree(position, passes, **options):
        with module_passes(model, passes):
            found = [step(m, ids[:, [position]], c, **options)[0] for m, c in zip((model, stock), caches, strict=True)]
        assert_within(*found, TOLERANCE)

    agree(2, 0, position_ids=torch.tensor([[40]]))
    agree(3, 1, attention_mask=torch.tensor([[1, 0, 1, 1]]))
    hooks = [each.lm_head.register_forward_hook(lambda *call: call[2] / 2) for each in (model, stock)]
    agree(4, 1)
    for each, hook in zip((model, stock), hooks, strict=True):
        hook.remove()
        each.lm_head.weight.data = -each.lm_head.weight.data
    agree(5, 0)


def test_a_failed_read_leaves_the_cache_as_it_was(small, monkeypatch):
    def fail(*_):
        raise PagemoeError("the disk is gone")

    model, ids = build_on(FakeGpu(), small(), resident=1, frames=1), tokens(4)
    cache = step(model, ids[:, :3])[1]
    model.graph_decoding.prepare(model)
    with monkeypatch.context() as patch, pytest.raises(PagemoeError, match="disk is gone"):
        patch.setattr(DataFile, "read_into", fail)
        step(model, ids[:, 3:], cache)
    with module_passes(model, 0):
        assert_within(step(model, ids[:, 3:], cache)[0], step(load_stock(small()), ids)[0][:, 3:], TOLERANCE)


def test_a_client_that_leaves_during_the_check_does_not_cost_a_server_its_graphs(small):
    model = build_on(FakeGpu(), small(), resident="100%")
    scheduler = Scheduler(model, Limits(context=8, cache_tokens=8, pass_tokens=8, batch=1, queue=0))
    scheduler._in_pass = [mock.Mock(cancelled=True)]
    with pytest.raises(PagemoeError):
        model.graph_decoding.prepare(model)
    assert path_of(model).name == "graph"


def test_memory_that_cannot_be_pinned_is_never_read_by_a_kernel(small, monkeypatch):
    def refuse(_):
        raise RuntimeError("out of memory")

    model = build_on(gpu := FakeGpu(), small(), resident=4)
    monkeypatch.setattr(gpu.copy_engine, "pin", refuse)
    with pytest.warns(UserWarning, match="could not all be pinned"), module_passes(model, 1):
        found = run(model, tokens(4), [3, 1])[0]
    assert_within(found, step(load_stock(small()), tokens(4))[0], TOLERANCE)
    assert cuda_paging.pull_kernel not in {launch[0] for launch in gpu.variants}
    assert path_of(model).name == "layer-graphs"


def test_build_names_the_path(small):
    assert cli("build", small(), "--device", "cpu", "--json").json["decoding"] == "fused"
