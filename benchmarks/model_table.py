"""Compare library models with one eager process, in train mode and float64, at small odd sizes.

    python benchmarks/model_table.py [NAME ...] [--op-by-op]    three simulated ranks
    torchrun --standalone --nproc-per-node 3 benchmarks/model_table.py [NAME ...]     real ranks and Inductor

It needs the `models` extra. `pretrained_resnet18` downloads its weights, and runs only when it is named.
"""

import argparse
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

import spmd_compiler
from spmd_compiler.testing import check
from spmd_compiler.testing.comparison import compare
from spmd_compiler.testing.steps import Step

TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4}  # deep batch-norm networks amplify rounding


class FourierLayer(nn.Module):
    """A layer of the Fourier neural operator (Li et al., 2021): mix the lowest modes, and add a pointwise path."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2, width, width, modes, modes, 2) / width)
        self.pointwise, self.modes = nn.Conv2d(width, width, 1), modes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spectrum, modes = torch.fft.rfft2(x), self.modes
        mixed = torch.zeros_like(spectrum)
        for rows, weight in zip((slice(modes), slice(-modes, None)), torch.view_as_complex(self.weights)):
            mixed[..., rows, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[..., rows, :modes], weight)
        return nn.functional.gelu(torch.fft.irfft2(mixed, x.shape[-2:]) + self.pointwise(x))


def neural_operator() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 1), FourierLayer(8, 5), FourierLayer(8, 5), nn.Conv2d(8, 1, 1))


def library(path: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    module, _, name = path.rpartition(".")
    return lambda: getattr(import_module(module), name)(*args, **kwargs)


def vision_transformer() -> nn.Module:
    model = library("torchvision.models.vit_b_16", image_size=80, num_classes=10)()
    nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero, which would hide every error
    return model


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    extra_inputs: tuple[Any, ...] = ()
    strict: bool = True
    training: bool = True


BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
DECODER = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2, **BLOCKS}
UNET = {
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    **BLOCKS,
}
CASES = {
    "resnet50": Case(library("torchvision.models.resnet50", num_classes=10), (2, 3, 65, 99)),
    "densenet121": Case(library("torchvision.models.densenet121", num_classes=10), (2, 3, 65, 99)),
    "deeplabv3_resnet50": Case(
        library("torchvision.models.segmentation.deeplabv3_resnet50", weights_backbone=None, num_classes=5),
        (3, 3, 33, 51),
    ),
    "dynunet_3d": Case(
        library(
            "monai.networks.nets.DynUNet", 3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[4, 8, 16], res_block=True
        ),
        (1, 1, 12, 12, 28),
    ),
    "autoencoder_kl_decoder": Case(lambda: library("diffusers.AutoencoderKL", **DECODER)().decoder, (1, 4, 7, 11)),
    "unet2d_model": Case(library("diffusers.UNet2DModel", **UNET), (2, 3, 10, 14), (torch.tensor([3, 500]),)),
    "fourier_operator": Case(neural_operator, (2, 3, 21, 31)),
    "vit_b_16": Case(vision_transformer, (2, 3, 80, 80), strict=False),
    "swin_t": Case(library("torchvision.models.swin_t", num_classes=10), (2, 3, 61, 125), strict=False),
    "pretrained_resnet18": Case(
        library("timm.create_model", "resnet18.a1_in1k", pretrained=True), (1, 3, 1500, 2001), training=False
    ),
}


def measure(case: Case) -> list[Any]:
    torch.manual_seed(0)
    dtype = torch.float64 if case.training else torch.float32
    model = case.build().to(dtype).train(case.training).requires_grad_(case.training)
    inputs = torch.randn(case.shape, dtype=dtype, requires_grad=case.training), *case.extra_inputs
    if "RANK" in os.environ:
        options = {"shard": -1, "fallback_random": True, "fullgraph": True}
        plan = spmd_compiler.explain(model, *inputs, mesh=int(os.environ["WORLD_SIZE"]), shard=-1, strict=case.strict)
        got = Step(model, inputs).run(lambda module: spmd_compiler.compile(module, **options)).results
        errors = compare(got, Step(model, inputs).run().results, TOLERANCE[dtype])
    else:
        report = check(model, *inputs, mesh=3, shard=-1, strict=case.strict, tolerance=TOLERANCE[dtype])
        plan, errors = report.plan, report.errors
    heavy = [
        node
        for node in plan.nodes
        if node.phase == "forward" and node.op.endswith(("convolution", "mm", "attention[0]"))
    ]
    split = sum(node.placements != ("Replicate",) for node in heavy)
    kinds = ", ".join(
        f"{count} {kind}" for kind, count in Counter(each.kind for each in plan.collectives).most_common()
    )
    # Dropout is drawn whole here, only so that it can be compared with eager mode's.
    fallbacks = [each for each in plan.fallbacks if "dropout" not in each.op and "bernoulli" not in each.op]
    return [f"{max(errors.values()):.0e}", len(fallbacks), f"{split} of {len(heavy)}", kinds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    parser.add_argument("--op-by-op", action="store_true", help="with Dynamo switched off")
    args = parser.parse_args()
    torch.compiler.set_stance("force_eager" if args.op_by_op else "default")
    names = args.names or [name for name, case in CASES.items() if case.training]
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown: {', '.join(unknown)}")
    warnings.simplefilter("ignore", spmd_compiler.FallbackWarning)
    rows, failed = [], False
    for name in names:
        try:
            results = measure(CASES[name])
        except (AssertionError, RuntimeError) as error:
            results, failed = [f"FAILED: {' '.join(str(error).split())[:400]}"], True
        rows.append([name, "x".join(map(str, CASES[name].shape)), *results])
        print(*rows[-1], file=sys.stderr, flush=True)
    if os.environ.get("RANK", "0") == "0":
        columns = "model", "input", "largest error", "fallbacks", "convolutions and products split", "collectives"
        print(tabulate(rows, columns, "github", disable_numparse=True))
    sys.exit(failed)


if __name__ == "__main__":
    main()
