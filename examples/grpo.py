"""Teach a paged model to answer in a format, with TRL's GRPO and a reward that a program checks.

python examples/grpo.py ibm-granite/granite-3.1-1b-a400m-instruct weights/grpo
"""

import re
from typing import Any

import click
import datasets
import trl

import pagemoe

# The model is told the format, and at first follows it only now and then.
SYSTEM = "Reply with only the number, in square brackets."
FORMAT = re.compile(r"\[\d+\]")


def sums() -> datasets.Dataset:
    rows = [
        {"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is {a} plus {b}?"}]}
        | {"answer": f"[{a + b}]"}
        for a in range(2, 10)
        for b in range(2, 10)
    ]
    return datasets.Dataset.from_list(rows)


def only_the_answer(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """Half for a reply that is a number in brackets and nothing else, and half for the right number."""
    replies = [completion[0]["content"].strip() for completion in completions]
    return [
        (bool(FORMAT.fullmatch(reply)) + (reply == right)) / 2 for reply, right in zip(replies, answer, strict=True)
    ]


@click.command()
@click.argument("source")
@click.argument("out")
@click.option("--steps", default=10, show_default=True)
def main(source: str, out: str, steps: int) -> None:
    model = pagemoe.build_paged(source, trainable="lora", resident="25%", host_memory="3GiB")
    settings = trl.GRPOConfig(
        output_dir=out,
        use_cpu=model.device.type == "cpu",
        max_steps=steps,
        learning_rate=5e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,  # four prompts, with four replies each
        num_generations=4,
        max_completion_length=6,
        beta=0.02,  # so there is a reference model
        logging_steps=1,
        save_strategy="no",
    )
    trainer = pagemoe.paged_trainer(trl.GRPOTrainer)(model, only_the_answer, args=settings, train_dataset=sums())
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
