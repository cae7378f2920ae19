"""Train neuraloperator's FNO with its H1 loss, on a field that is split by rows.

torchrun --standalone --nproc-per-node 2 examples/recipes/neural_operator.py
"""

import os

import torch
from neuralop import H1Loss
from neuralop.models import FNO

import spmd_compiler

DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


def main() -> None:
    torch.manual_seed(0)
    model, h1 = FNO((6, 6), 1, 1, hidden_channels=8, n_layers=1).to(DEVICE), H1Loss(d=2)
    loss_of = spmd_compiler.compile(lambda x, y: h1(model(x), y), shard=-2, strict=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    field = torch.randn(2, 1, 18, 24).to(DEVICE)
    for _ in range(4):
        loss = loss_of(field, field.cumsum(-1) / 4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
