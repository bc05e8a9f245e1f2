"""Potluck's loader in Lightning's Trainer.

python examples/with_lightning.py [FOLDER]
"""

import sys

import lightning
import synthetic
import torch
from torch import nn
from torchvision import datasets, transforms

from potluck import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.model(images), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    with synthetic.images(sys.argv[1] if len(sys.argv) > 1 else None) as folder:
        chain = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
        dataset = datasets.ImageFolder(folder, chain)
        loader = DataLoader(dataset, batch_size=16, shuffle=True, num_workers="auto")
        trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False, enable_checkpointing=False)
        trainer.fit(Classifier(len(dataset.classes)), loader)
    print(loader.explain())
    print(f"decoded {loader.stats().decoded}, reused {loader.stats().reused}")
