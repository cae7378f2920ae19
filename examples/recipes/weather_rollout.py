"""Train a forecast model on a zarr store, with a latitude-weighted loss, and write its rollout to another store.

python examples/recipes/weather_rollout.py
torchrun --standalone --nproc-per-node 4 examples/recipes/weather_rollout.py

Each line that differs from the one-process script has a comment above it.
"""

import argparse
from pathlib import Path

import sample_data
import torch
import torch.nn.functional as F
import zarr
from torch import nn

# new
import spmd_compiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 3  # of the forecast


class Forecaster(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode, self.decode = nn.Conv2d(2, width, 3), nn.Conv2d(width, 2, 3)

    def forward(self, state: torch.Tensor) -> torch.Tensor:
        padded = F.pad(F.pad(state, (2, 2, 0, 0), "circular"), (0, 0, 2, 2), "replicate")  # longitudes wrap around
        return state + self.decode(F.gelu(self.encode(padded)))


def read(store: zarr.Array, time: int) -> torch.Tensor:
    # was: return torch.from_numpy(store[time : time + 1]).to(DEVICE)
    return spmd_compiler.distribute(store, (-2, -1), mesh=(2, 2), at=slice(time, time + 1))


def main(folder: Path, grid: list[int], width: int) -> None:
    sample_data.weather(folder, grid, STEPS)
    history = zarr.open_array(folder / "history.zarr", mode="r")
    forecast = zarr.open_array(folder / "forecast.zarr", mode="r+")
    state = read(history, history.shape[0] - 1)

    torch.manual_seed(0)
    model = Forecaster(width).to(DEVICE)
    # new
    model = spmd_compiler.compile(model, strict=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    area = torch.linspace(-1.5, 1.5, grid[0], device=DEVICE).cos()[:, None]
    for start in range(history.shape[0] - 2):
        predicted, loss = read(history, start), 0
        for time in (start + 1, start + 2):
            predicted = model(predicted)
            loss = loss + ((predicted - read(history, time)).square() * area / area.mean()).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.6f}")

    with torch.no_grad():
        for step in range(STEPS):
            state = model(state)
            # was: forecast[step] = state[0].cpu().numpy()
            spmd_compiler.write_shards(forecast, state[0], at=step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/weather"), help="for the data and the forecast")
    parser.add_argument("--grid", type=int, nargs=2, default=[19, 36], help="latitudes and longitudes of made-up data")
    parser.add_argument("--width", type=int, default=8)
    main(**vars(parser.parse_args()))
