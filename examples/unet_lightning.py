"""A U-Net in Lightning: BatchNorm, skip connections, submodules that the step calls directly, an
averaged deep copy, several resolutions, and a pretrained backbone that is unfrozen midway."""

import lightning
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import tightfit
from tightfit.lightning import BudgetCallback

BUDGET = "850MiB"


class Decoder(nn.Module):
    def __init__(self, skips, width=48):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels + (width if at else 0), width, 1),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
                nn.Conv2d(width, width, 3, padding=1),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            )
            for at, channels in enumerate(reversed(skips))
        )
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, skips):
        hidden = self.blocks[0](skips[-1])
        for block, skip in zip(self.blocks[1:], reversed(skips[:-1]), strict=True):
            hidden = block(torch.cat([F.interpolate(hidden, skip.shape[2:]), skip], 1))
        return self.head(hidden)


class Segmenter(lightning.LightningModule):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone.train().requires_grad_(False)
        self.decoder = Decoder([3, *backbone.config.hidden_sizes])
        self.losses = []

    def on_train_start(self):
        self.average = AveragedModel(self.decoder, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def on_train_epoch_start(self):
        self.backbone.requires_grad_(self.current_epoch >= self.trainer.max_epochs // 2)

    def training_step(self, batch, batch_index):
        images, masks = batch
        features = self.backbone(images, output_hidden_states=True).hidden_states[1:]
        loss = F.binary_cross_entropy_with_logits(self.decoder([images, *features]), masks)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_index):
        self.average.update_parameters(self.decoder)
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def build():
    torch.manual_seed(0)
    return Segmenter(hf.AutoModel.from_pretrained("microsoft/resnet-50"))


def batches(sides):
    """Smooth noise, whose bright patches are to be found."""
    chance = torch.Generator().manual_seed(0)
    for side in sides:
        images = F.interpolate(torch.randn(8, 3, 8, 8, generator=chance), side, mode="bilinear")
        yield images, (images.mean(1, keepdim=True) > 0).float()


def train(model, budget, sides=(160, 192, 128, 176), epochs=4, **options):
    callbacks = [BudgetCallback(budget)] if budget else []  # The only new line.

    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        **options,
    )
    trainer.fit(model, torch.utils.data.DataLoader(list(batches(sides)), batch_size=None))
    return model.losses


if __name__ == "__main__":
    model = build()
    train(model, BUDGET)
    print(tightfit.report(model))
