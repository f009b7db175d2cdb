"""The peer of training.py: `stock_training.py TEXT STEPS` fine-tunes Granite in memory, and prints one JSON line."""

import json
import sys
import time
from pathlib import Path

import torch
from common import granite_folder
from transformers import AutoModelForCausalLM, AutoTokenizer

from pagemoe.memory.machine import peak_rss
from pagemoe.torch_internals import cpu_has_bf16


def main(text: str, steps: str) -> None:
    faster = torch.bfloat16 if cpu_has_bf16() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(granite_folder(), dtype=faster).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.Adafactor(model.parameters(), lr=1e-3)
    ids = AutoTokenizer.from_pretrained(granite_folder())(Path(text).read_text()[:100_000])["input_ids"]
    seconds = []
    for batch in torch.tensor(ids[: int(steps) * 1024]).view(-1, 2, 512):
        start = time.perf_counter()
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"tok_s": 1024 / min(seconds), "peak_rss_mib": peak_rss() >> 20}))  # its best step


if __name__ == "__main__":
    main(*sys.argv[1:])
