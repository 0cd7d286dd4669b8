"""A training loop of Accelerate's."""

import tiny
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = tiny.model()
replica, optimizer, batches = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters(), lr=0.01),
    torch.utils.data.DataLoader(tiny.texts(), tiny.BATCH, shuffle=True),
)
losses = []
for batch in batches:
    loss = replica(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()))
tiny.keep(losses=torch.stack(losses), **model.state_dict())
accelerator.wait_for_everyone()  # Gloo can abort in an exit straight after a call on tensors
accelerator.end_training()
