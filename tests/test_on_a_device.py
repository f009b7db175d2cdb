"""The core of the engine on `cuda`, held to its results on the CPU: on the stand-in, and on a GPU if there is one."""

import pytest
import torch
from gguf_support import write_gguf
from quant_support import packed
from training_support import TEXT, OwnModel, build, cli, metrics_of, micro_batches, text_file, train_words

import pagemoe
from support import (
    FAMILIES,
    assert_same_bits,
    assert_within,
    load_stock,
    on_cpu,
    paged_gradients,
    save_stock,
    token_batch,
)

pytestmark = [
    pytest.mark.parametrize(
        "cuda",
        [
            pytest.param("cuda", id="stand-in", marks=pytest.mark.stand_in),
            pytest.param("cuda", id="gpu", marks=pytest.mark.cuda),
        ],
    ),
    pytest.mark.filterwarnings("error:.*failed (the|its) check"),
]


@pytest.fixture(autouse=True)
def repeatable_attention():
    """A GPU's fused attention kernels do not promise the same gradients twice."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


def trainer_on(device, folder, method="all", *, resident=3, dtype="auto", **settings):
    model = build(folder, method, device, resident=resident, dtype=dtype)
    return pagemoe.Trainer(model, pagemoe.TrainConfig(**{"lr": 0.01, "eps": 1e-4} | settings))


def after_steps(trainer, steps, count=2):
    """The weights, once the trainer has come to this step."""
    for step in range(trainer.steps, steps):
        trainer.train_step(micro_batches(step, count, trainer.model.device))
    return on_cpu(trainer.model.state_dict())


def generated(model, rows=1):
    ids = token_batch(rows=rows, length=5, device=model.device)["input_ids"]
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output.sequences.tolist(), torch.stack(output.logits).cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_generates_and_has_the_gradients_of_the_cpu(tmp_path, cuda, family):
    folder, found = save_stock(tmp_path, family), {}
    for device in ("cpu", cuda):
        model = pagemoe.build_paged(folder, device, resident=2)
        tokens, logits = generated(model, rows=2)
        model.train()(**token_batch(device=device)).loss.backward()
        found[device] = tokens, logits, on_cpu(paged_gradients(model))
    assert model.device.type == "cuda" and found[cuda][0] == found["cpu"][0]
    assert_within(found[cuda][1:], found["cpu"][1:], 2e-5)


@pytest.mark.parametrize(
    ("method", "count", "settings"),
    [
        ("all", 2, {"optimizer": "adamw", "balance_coef": 0.1, "z_coef": 0.01, "offload_activations": True}),
        ("all", 2, {"optimizer": "adafactor"}),
        ("experts", 1, {"optimizer": "adamw", "step_in_backward": True}),
        ("lora", 2, {"optimizer": "adamw"}),
        ("lora", 1, {"optimizer": "adafactor"}),
    ],
    ids=str,
)
def test_training_reaches_the_weights_of_the_cpu(tiny, cuda, method, count, settings):
    found = after_steps(trainer_on(cuda, tiny, method, **settings), 2, count)
    expected = after_steps(trainer_on("cpu", tiny, method, **settings | {"offload_activations": False}), 2, count)
    assert_within(found, expected, 2e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_a_saved_run_resumes_to_the_same_bits_with_other_slots_and_opens_on_the_cpu(tmp_path, cuda, optimizer):
    """Both dropout and the rounding to bf16 draw random numbers on the device."""
    source = save_stock(tmp_path / "source", "granitemoe", dtype=torch.bfloat16, attention_dropout=0.1)
    first = trainer_on(cuda, source, optimizer=optimizer, resident=1)
    saved = after_steps(first, 1)
    first.save(tmp_path / "run")
    first.close()
    first.model.save_pretrained(tmp_path / "export")
    unbroken = after_steps(first, 2)
    assert_same_bits(pagemoe.build_paged(tmp_path / "run", "cpu").state_dict(), saved)
    assert_same_bits(load_stock(tmp_path / "export").state_dict(), saved)

    second = trainer_on(cuda, tmp_path / "run", optimizer=optimizer, resident="100%")
    second.load(tmp_path / "run")
    assert_same_bits(after_steps(second, 2), unbroken)


@pytest.mark.parametrize("flags", [("--quant", "int4"), ("--quant", "int8", "--int8-trunk")], ids=" ".join)
def test_a_quantised_store_generates_and_trains_adapters_as_on_the_cpu(tmp_path, cuda, flags):
    source = save_stock(tmp_path / "source", moe_intermediate_size=32)
    store = packed(source, tmp_path / "store", *flags)
    found, expected = (generated(pagemoe.build_paged(store, device, resident=2)) for device in (cuda, "cpu"))
    assert found[0] == expected[0]
    assert_within(found[1], expected[1], 2e-5)
    assert_within(*(after_steps(trainer_on(device, store, "lora"), 2, 1) for device in (cuda, "cpu")), 2e-5)


def test_a_gguf_generates_and_trains_adapters_as_on_the_cpu(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr("pagemoe.kernels.matrix.LEAST_WEIGHTS", 1 << 30)  # so that no CPU kernel is compiled
    path, _ = write_gguf(tmp_path / "model.gguf")
    models = (pagemoe.build_paged(path, device, resident=2, dtype="float32") for device in (cuda, "cpu"))
    found, expected = map(generated, models)
    assert found[0] == expected[0]
    assert_within(found[1], expected[1], 1e-4)
    trainers = (trainer_on(device, path, "lora", dtype="float32") for device in (cuda, "cpu"))
    assert_within(*(after_steps(trainer, 2, 1) for trainer in trainers), 1e-4)


def test_the_commands_give_the_results_of_the_cpu(tiny, tmp_path, cuda):
    data, found = text_file(tmp_path, TEXT[:100]), {}
    for device in ("cpu", cuda):
        run, on = tmp_path / device, ("--device", device, "--resident", 3, "--json")
        assert cli(*train_words(tiny, data, run, "--steps", 2, "--val-split", 0.2, "--experts-top", 3, *on)).json
        losses = [line[key] for line in metrics_of(run) for key in ("loss", "val_loss") if key in line]
        words = ("generate", run, "--prompt", "Line", "--max-new-tokens", 3, *on)
        found[device] = losses, cli(*words).json["token_ids"]
    assert found[cuda] == (pytest.approx(found["cpu"][0], abs=1e-4), found["cpu"][1])
    sampling = ("--temperature", 1, "--top-k", 50, "--top-p", 0.9, "--repetition-penalty", 1.2, "--seed", 1)
    first, second = (cli(*words, *sampling).json["token_ids"] for _ in range(2))
    assert first == second != found[cuda][1]


def test_a_users_module_moves_to_the_device_and_back_with_its_trained_experts(cuda):
    found, batch = [], torch.randn(9, 6, generator=torch.Generator().manual_seed(0))
    for device in ("cpu", cuda):
        model = OwnModel().to(device)
        model.dropout.p = 0.0  # each device has random numbers of its own
        trainer = pagemoe.Trainer(model, pagemoe.TrainConfig(lr=0.01, eps=1e-4, balance_coef=0.1))
        for _ in range(2):
            trainer.train_step([{"x": batch.to(device)}])
        found.append(model.cpu().state_dict())
    assert_within(*found, 2e-5)
