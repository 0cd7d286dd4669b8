"""Hugging Face's Trainer. `--compile` adds torch.compile."""

import sys

import tiny
import torch
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "output",
    use_cpu=True,
    max_steps=tiny.STEPS,
    per_device_train_batch_size=tiny.BATCH,
    learning_rate=0.01,
    torch_compile="--compile" in sys.argv,
    report_to="none",
)
model = tiny.model()
trainer = Trainer(model, arguments, train_dataset=tiny.texts(), eval_dataset=tiny.texts())
losses = [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]
tiny.keep(losses=torch.tensor(losses, dtype=torch.float64), **model.state_dict())
trainer.accelerator.end_training()
