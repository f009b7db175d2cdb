"""Training whose results a release has recorded. It uses only the public surface, so any release can run it."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from training_support import cli, metrics_of, text_file, train_words

import pagemoe
from support import save_stock

FIXTURES = Path(__file__).parent / "fixtures"
RECIPES = {
    "adamw": ("--grad-accum", 2, "--balance-coef", 0.01, "--z-coef", 0.001),
    "adafactor": ("--optimizer", "adafactor", "--trainable", "experts", "--schedule", "linear", "--lr", 0.05),
    "lora": ("--trainable", "lora", "--lora-rank", 2, "--warmup-steps", 3),
}


def fixed_checkpoint(folder):
    """Its weights do not depend on how transformers initialises: numpy's legacy generator never changes."""
    path = save_stock(folder) / "model.safetensors"
    weights = {}
    for name, like in load_file(path).items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(like.shape)
        weights[name] = torch.from_numpy(("norm" in name) + 0.1 * noise).float()
    save_file(weights, path, {"format": "pt"})
    return folder


def loss_curve(recipe, folder):
    """Sixteen steps, which go into a second pass over the data."""
    source, run = fixed_checkpoint(folder / "source"), folder / "run"
    sizes = ("--steps", 16, "--batch-size", 4, "--seq-len", 16, "--resident", 3, "--seed", 7)
    assert cli(*train_words(source, text_file(folder), run, *sizes, *RECIPES[recipe])).json
    return {key: [line[key] for line in metrics_of(run) if key in line] for key in ("loss", "grad_norm", "lr")}


def resumed_weights(name, folder):
    """Of a `run-v1` run that goes on from step 3 to step 15, which is in its second pass over the data."""
    copy = shutil.copytree(FIXTURES / "run-v1", folder / "copy")
    words = ("--data", copy / "text.txt", "--out", copy / name, "--resume", "--steps", 15, "--device", "cpu")
    assert cli("train", copy / name, *words, "--json").json["step"] == 15
    return {key: tensor.clone() for key, tensor in pagemoe.build_paged(copy / name, "cpu").state_dict().items()}
