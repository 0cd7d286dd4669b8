"""Generation by a model that Transformers cuts into a piece for each rank."""

import tempfile

import tiny
import torch
from transformers import AutoModelForCausalLM

with tempfile.TemporaryDirectory() as folder:
    tiny.model().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
output = model.generate(
    tiny.texts()[0]["input_ids"][None],
    min_new_tokens=tiny.STEPS,
    max_new_tokens=tiny.STEPS,
    output_logits=True,
    return_dict_in_generate=True,
)
tiny.keep(tokens=output.sequences, logits=torch.stack(output.logits))
torch.distributed.destroy_process_group()
