"""Fine-tunes timm's ResNet-18 on a folder with one folder of images for each class.

python examples/resnet/train.py FOLDER
accrual train --workers 2 -- python examples/resnet/train.py FOLDER
"""

import argparse
import os

import timm
import torch
from timm.data.transforms_factory import create_transform
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import accrual


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes ResNet-18 on a folder of images.")
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--lr", type=float, default=0.01, help="the highest rate")
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--dropout", type=float, default=0.1)
    args = parser.parse_args()

    images = ImageFolder(args.folder, create_transform(args.size, is_training=True))
    loader = DataLoader(images, 16, shuffle=True, drop_last=True, num_workers=2)

    torch.manual_seed(1)
    model = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, num_classes=len(images.classes), drop_rate=args.dropout
    )
    if torch.cuda.is_available():
        model.cuda(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())

    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9, weight_decay=1e-4)
    updates = accrual.updates(loader, epochs=args.epochs, slots=2)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=updates)

    with accrual.join(
        model,
        loader,
        optimizer=optimizer,
        scheduler=scheduler,
        epochs=args.epochs,
        slots=2,
        ema=0.9,
        out="runs/resnet",
    ) as job:
        for x, y in job.batches():
            logits = model(x)
            loss = torch.nn.functional.cross_entropy(logits, y)
            loss.backward()
            job.step(loss)
            job.log(accuracy=(logits.argmax(1) == y).float().mean())


if __name__ == "__main__":  # Loading processes may import this file again.
    main()
