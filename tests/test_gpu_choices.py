"""What the engine asks of torch on GPUs that the stand-in device cannot be: a second one, an old one, a Hopper."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from training_support import build, train

from pagemoe.distributed.ranks import start_process_group
from pagemoe.memory.machine import resolve_device
from pagemoe.training.optimizer import PagedOptimizer
from support import token_batch

SECOND = torch.device("cuda", 1)


def test_a_rank_takes_the_gpu_of_its_local_rank_and_asks_nccl_to_raise(monkeypatch):
    cuda = {"device_count": lambda: 2, "is_available": lambda: True, "set_device": (chosen := mock.Mock())}
    monkeypatch.setattr(torch.distributed, "init_process_group", start := mock.Mock())
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.dict(os.environ, LOCAL_RANK="1"):
        assert [resolve_device(name).index for name in ("auto", "cuda", "cuda:0")] == [1, 1, 0]
        start_process_group(SECOND, 5)
        assert os.environ["TORCH_NCCL_BLOCKING_WAIT"] == "1" and start.call_args.args == ("nccl",)
    chosen.assert_called_once_with(SECOND)


def test_a_run_keeps_the_generator_of_the_models_own_gpu(tiny, tmp_path, monkeypatch):
    trainer, state = train(build(tiny), 1), torch.arange(16, dtype=torch.uint8)
    monkeypatch.setattr(PagedOptimizer, "device", SECOND)
    monkeypatch.setattr(torch.cuda, "get_rng_state", {SECOND: state}.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_rng_state", restored := mock.Mock())
    trainer.save(tmp_path / "run")
    trainer.load(tmp_path / "run")
    assert torch.equal(restored.call_args.args[0], state) and restored.call_args.args[1] == SECOND


@pytest.mark.stand_in
def test_attention_avoids_cudnn_and_before_ampere_repeats_grouped_keys(tiny, monkeypatch):
    model, seen, attend = build(tiny, None, "cuda", dtype="float16"), set(), F.scaled_dot_product_attention

    def watched(query, key, *rest, **options):
        if query.is_cuda:
            seen.add((query.shape[2], query.shape[1] == key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    for length in (256, 1):
        model(token_batch(length=length, device="cuda")["input_ids"][:1])
    assert model.config.num_attention_heads > model.config.num_key_value_heads and (256, True, False) in seen
    assert len(seen) == 2 and not any(cudnn for *_, cudnn in seen) and torch.backends.cuda.cudnn_sdp_enabled()
