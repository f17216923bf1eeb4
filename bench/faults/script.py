"""The Python workers' script, with a table, buffers and dropout."""

import logging
import sys

import torch
from torch import Tensor, nn

import accrual
from bench.ddp_train import move_to


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ids = accrual.Embedding(8, min_count=2)
        hidden = [nn.Linear(72, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2)]
        self.head = nn.Sequential(*hidden, nn.Linear(128, 1))

    def forward(self, keys: Tensor, x: Tensor) -> Tensor:
        y: Tensor = self.head(torch.cat([self.ids(keys), x], 1))
        return y


def train(host: str) -> None:
    move_to(host)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", force=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keys, x = torch.randint(100, (240,)), torch.randn(240, 64)
    rows = torch.utils.data.TensorDataset(keys, x, (x[:, 0] + keys % 3).unsqueeze(1))
    loader = torch.utils.data.DataLoader(rows, batch_size=16, shuffle=True)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    try:
        with accrual.join(model, loader, optimizer=optimizer, epochs=40, slots=3) as job:
            for keys, x, y in job.batches():
                loss = nn.functional.mse_loss(model(keys, x), y)
                loss.backward()
                job.step(loss)
    except accrual.AccrualError as error:  # A forked process does not call the package's hook.
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
