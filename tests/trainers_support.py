"""Small jobs for the trainers of transformers and TRL, which run on a stock model and on a paged one alike."""

import os
import random
import signal
import string

import datasets
import torch
import transformers
import trl

import pagemoe
from pagemoe.checkpoint.folder import load_tokenizer

TRAINERS = {
    "plain": (transformers.Trainer, transformers.TrainingArguments),
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}
_SETTINGS = {
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-3,
    "adam_epsilon": 1e-4,  # or a gradient that is only rounding would move a weight by the whole rate
    "weight_decay": 0.1,
    "max_grad_norm": 0.05,
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
_ROLLOUTS = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}


def rows_for(kind):
    """Long enough that each step uses every expert: a paged optimiser leaves alone one that got no token."""
    chance = random.Random(0)

    def words(least):
        return "".join(chance.choices(string.ascii_letters, k=chance.randint(least, 20)))

    def row(number):
        ids = [chance.randrange(256) for _ in range(24)]
        return {
            "plain": {"input_ids": ids, "labels": [-100] * (number % 7) + ids[number % 7 :]},
            "sft": {"prompt": words(4), "completion": words(12)},
            "dpo": {"prompt": words(4), "chosen": words(12), "rejected": words(12)},
            "kto": {"prompt": words(4), "completion": words(12), "label": number % 2 == 0},
            "grpo": {"prompt": words(4)},
        }[kind]

    return datasets.Dataset.from_list([row(number) for number in range(32)])


def low_tokens(completion_ids, **_):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def trainer_for(kind, model, source, out, *, paged=True, given={}, **settings):  # noqa: B006
    """`given` goes to the trainer, and `settings` to its arguments."""
    cls, config = TRAINERS[kind]
    given = {"train_dataset": rows_for(kind)} | ({"reward_funcs": low_tokens} if kind == "grpo" else {}) | given
    if kind != "plain":
        tokenizer = load_tokenizer(source)
        tokenizer.pad_token = tokenizer.eos_token
        given = {"processing_class": tokenizer} | given
    args = config(output_dir=str(out), **_SETTINGS | (_ROLLOUTS if kind == "grpo" else {}) | settings)
    trainer = (pagemoe.paged_trainer(cls) if paged else cls)(model=model, args=args, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, name):
    return torch.tensor([float(entry[name]) for entry in trainer.state.log_history if name in entry])


def trained(*arguments, resume=None, **options):
    trainer = trainer_for(*arguments, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def killed_while_saving(kind, method, source, out, settings):
    """In a child: die with step 3's weights on the disk, but not the rest of its checkpoint."""
    trainer = trainer_for(kind, pagemoe.build_paged(source, "cpu", trainable=method), source, out, **settings)
    save = trainer._save_optimizer_and_scheduler

    def save_or_die(folder):
        if trainer.state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        save(folder)

    trainer._save_optimizer_and_scheduler = save_or_die
    trainer.train()
