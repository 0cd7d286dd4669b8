"""Lightning's Trainer, with the strategy "ddp"."""

import lightning
import tiny
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny.model()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


module = Module()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1)
trainer.fit(module, torch.utils.data.DataLoader(tiny.texts(), tiny.BATCH))
tiny.keep(loss=trainer.callback_metrics["loss"], **module.state_dict())
