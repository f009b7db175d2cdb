"""Sequences that share a pass get the logits that they would get alone."""

import pytest
import torch
from serving_support import random_prompt, stock

from pagemoe.decode.cpu import runner as fused
from pagemoe.serving.model_runner import ModelRunner, Segment
from support import assert_same_bits, assert_within


@pytest.mark.families
def test_a_shared_pass_gives_each_sequence_its_stock_logits(family, open_service):
    _, folder = family
    runner, texts = ModelRunner(open_service(folder).model), [random_prompt(24, seed) for seed in range(3)]
    assert runner.shared
    with torch.inference_mode():
        expected = stock(folder)[0](torch.tensor(texts), use_cache=False).logits
        segments = [Segment([], 0, None) for _ in texts]
        for counts in ((9, 1, 0), (1, 7, 3), (1, 1, 1), (0, 2, 0), (10, 1, 11), (1, 0, 0), (1, 1, 1)):
            rows = [row for row, count in enumerate(counts) if count]
            for row in rows:
                start = segments[row].start + len(segments[row].tokens)
                segments[row] = Segment(texts[row][start : start + counts[row]], start, segments[row].cache)
            ends = [segments[row].start + counts[row] - 1 for row in rows]
            assert_within(runner.run([segments[row] for row in rows]), expected[rows, ends], 2e-5)


@pytest.mark.parametrize("resident", [1, 5, "100%"])
def test_a_fused_batch_gives_each_sequence_the_bits_that_it_gets_alone(resident, wide, open_service, monkeypatch):
    model = open_service(wide, dtype="bfloat16", resident=resident).model
    runner, texts, steps = ModelRunner(model), [random_prompt(20, seed) for seed in range(4)], 12
    monkeypatch.setattr(fused, "BATCH_SPARE_POSITIONS", 5)

    def decode(rows):
        prompts = [Segment(texts[row][: row + 2], 0, None) for row in rows]
        for prompt in prompts:
            runner.run([prompt])
        places = [(row, len(prompt.tokens), prompt.cache) for row, prompt in zip(rows, prompts, strict=True)]
        before = model.pager.stats()
        logits = [runner.run([Segment([texts[r][n + i]], n + i, c) for r, n, c in places]) for i in range(steps)]
        after = model.pager.stats()
        return torch.stack(logits, dim=1), after.hits + after.misses - before.hits - before.misses

    with torch.inference_mode():
        (together, uses), alone = decode(range(4)), [decode([row]) for row in range(4)]
    assert_same_bits(together, torch.cat([logits for logits, _ in alone]))
    assert uses < 0.8 * sum(count for _, count in alone)
