"""One engine on one model, for beside_llama.py and gguf_files.py. Each result is a line of JSON.

engines.py turns pagemoe|llama MODEL CONTEXT, and then lines of `prefill|decode TOKENS SEED`, to which it gives tok/s
engines.py speed pagemoe|llama MODEL.gguf PROMPT_TOKENS NEW_TOKENS, for a file that is larger than the RAM
engines.py loss pagemoe|llama MODEL.gguf TEXT
engines.py step pagemoe MODEL.gguf TOKENS
"""

import inspect
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from llama_peer import peak_rss_mib

Feed = Callable[[list[int], bool], float]  # tokens, and whether they start a new text
_WINDOW = 512


def _llama(path: str, context: int, paged: bool) -> Feed:
    import llama_cpp as cpp

    cpp.llama_backend_init()
    loading, settings = cpp.llama_model_default_params(), cpp.llama_context_default_params()
    loading.use_extra_bufts = not paged  # its repacked weights are faster, but must all be in RAM
    settings.n_ctx = settings.n_batch = context
    settings.n_threads = settings.n_threads_batch = os.cpu_count()
    state = cpp.llama_init_from_model(cpp.llama_model_load_from_file(os.fsencode(path), loading), settings)

    def feed(ids: list[int], fresh: bool) -> float:
        if fresh:
            cpp.llama_memory_clear(cpp.llama_get_memory(state), True)
        tokens = (cpp.llama_token * len(ids))(*ids)
        if cpp.llama_decode(state, cpp.llama_batch_get_one(tokens, len(ids))):
            sys.exit("llama.cpp could not decode")
        return cpp.llama_get_logits_ith(state, -1)[0]

    return feed


def _pagemoe(path: str, context: int, paged: bool) -> Feed:
    """Through the public API alone, which every checkout has."""
    import torch
    from transformers import Qwen3MoeForCausalLM

    import pagemoe

    name = "cache" if "cache" in inspect.signature(Qwen3MoeForCausalLM.forward).parameters else "past_key_values"
    model = pagemoe.build_paged(path, "cpu", resident=None if paged else "100%", max_context=context, trainable=None)
    model.generate(torch.tensor([[1, 2]]), max_new_tokens=2, do_sample=False)  # which fills the slots
    cache = None

    @torch.inference_mode()
    def feed(ids: list[int], fresh: bool) -> float:
        nonlocal cache
        given = {name: None if fresh else cache}
        output = model(input_ids=torch.tensor([ids]), use_cache=True, logits_to_keep=1, **given)
        cache = getattr(output, name)
        return float(output.logits[0, -1, 0])

    return feed


def _timed(work: Callable[..., float], *arguments: object) -> float:
    start = time.perf_counter()
    if not np.isfinite(work(*arguments)):
        sys.exit("the result is not finite")
    return time.perf_counter() - start


def turns(engine: str, path: str, context: str) -> dict[str, float]:
    """Engines that are asked the same are fed the same random tokens."""
    feed = {"llama": _llama, "pagemoe": _pagemoe}[engine](path, int(context), False)
    for work, count, seed in map(str.split, sys.stdin):
        ids = np.random.default_rng(int(seed)).integers(300, 100_000, int(count)).tolist()
        if work == "prefill":
            seconds = _timed(feed, ids, True) / len(ids)
        else:
            seconds = statistics.median(_timed(feed, [token], False) for token in ids)
        print(1 / seconds, flush=True)
    return {}


def speed(engine: str, path: str, prompt: str, count: str) -> dict[str, float]:
    """Both engines are fed the same random tokens, so that neither can settle on a few experts."""
    ids = np.random.default_rng(0).integers(300, 40_000, int(prompt) + 3 + int(count)).tolist()
    feed = {"llama": _llama, "pagemoe": _pagemoe}[engine](path, len(ids) + 256, True)
    feed(ids[:16], True)
    prefill = _timed(feed, ids[: int(prompt)], True)
    steps = [_timed(feed, [token], False) for token in ids[int(prompt) :]]
    return {"prefill_tok_s": int(prompt) / prefill, "decode_tok_s": 1 / statistics.median(steps[3:])}


def loss(engine: str, path: str, text: str) -> dict[str, float]:
    """Each engine uses its own tokenizer, and scores windows of 512 tokens."""
    import torch

    if engine == "llama":
        import llama_cpp

        threads = {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
        peer = llama_cpp.Llama(path, n_ctx=_WINDOW, n_batch=_WINDOW, logits_all=True, verbose=False, **threads)
        ids = peer.tokenize(Path(text).read_bytes(), add_bos=False)
    else:
        import pagemoe

        model = pagemoe.build_paged(path, "cpu", resident="100%", trainable=None)
        ids = pagemoe.load_tokenizer(path).encode(Path(text).read_text(), add_special_tokens=False)
    losses = []
    for window in torch.tensor(ids).split(_WINDOW):
        if engine == "llama":
            peer.reset()
            peer.eval(window.tolist())
            logits = torch.from_numpy(peer.scores[: len(window)])
        else:
            with torch.inference_mode():
                logits = model(input_ids=window[None], use_cache=False).logits[0].float()
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], window[1:], reduction="none"))
    return {"loss": float(torch.cat(losses).mean()), "tokens": len(ids)}


def step(_: str, path: str, tokens: str) -> dict[str, float]:
    """One optimiser step of LoRA's defaults, over attention and every expert."""
    import torch

    import pagemoe

    model = pagemoe.build_paged(path, "cpu", trainable="lora", max_context=int(tokens))
    trainer = pagemoe.Trainer(model, pagemoe.TrainConfig())
    ids = torch.from_numpy(np.random.default_rng(0).integers(300, 40_000, (1, int(tokens))))
    seconds = _timed(lambda: trainer.train_step([{"input_ids": ids, "labels": ids}]).loss)
    return {"step_s": seconds, "bytes_written": model.pager.stats().bytes_written}


if __name__ == "__main__":
    found = {"turns": turns, "speed": speed, "loss": loss, "step": step}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(found | {"peak_rss_mib": peak_rss_mib()}))
