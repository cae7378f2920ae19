"""GPUs by the names that people call them, with the peaks of NVIDIA's data sheets."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    """Rates are in TFLOP/s without sparsity, and bandwidths in GB/s for one direction."""

    half: float
    tf32: float  # where there is no TF32, as `float32`
    float32: float
    float64: float
    memory_bandwidth: float
    link_bandwidth: float  # NVLink, or else PCIe
    gigabytes: tuple[int, ...]  # the sizes that are sold, the usual one first
    has_inline_ecc: bool = False  # whether error correction takes a sixteenth of them


GPUS = {
    "v100": Gpu(125, 15.7, 15.7, 7.8, 900, 150, (16, 32)),
    "v100-pcie": Gpu(112, 14, 14, 7, 900, 16, (16, 32)),
    "t4": Gpu(65, 8.1, 8.1, 0.25, 320, 16, (16,), True),
    "a10": Gpu(125, 62.5, 31.2, 0.49, 600, 32, (24,), True),
    "a10g": Gpu(70, 35, 35, 0.49, 600, 32, (24,), True),
    "a30": Gpu(165, 82, 10.3, 10.3, 933, 32, (24,)),
    "a40": Gpu(149.7, 74.8, 37.4, 0.58, 696, 32, (48,), True),
    "a100": Gpu(312, 156, 19.5, 19.5, 2039, 300, (80, 40)),
    "a100-pcie": Gpu(312, 156, 19.5, 19.5, 1935, 32, (80, 40)),
    "l4": Gpu(121, 60, 30.3, 0.47, 300, 32, (24,), True),
    "l40": Gpu(181, 90.5, 90.5, 1.4, 864, 32, (48,), True),
    "l40s": Gpu(362, 183, 91.6, 1.4, 864, 32, (48,), True),
    "h100": Gpu(989, 494, 67, 67, 3350, 450, (80,)),
    "h100-pcie": Gpu(756, 378, 51, 51, 2000, 64, (80,)),
    "h100-nvl": Gpu(835, 417, 60, 60, 3900, 300, (94,)),
    "h200": Gpu(989, 494, 67, 67, 4800, 450, (141,)),
    "h200-nvl": Gpu(835, 417, 60, 60, 4800, 450, (141,)),
    "gh200": Gpu(989, 494, 67, 67, 4000, 450, (96, 144)),
    "b200": Gpu(2250, 1100, 75, 37, 7700, 900, (180, 192)),
    "gb200": Gpu(2500, 1250, 80, 40, 8000, 900, (186,)),
    "rtx-3090": Gpu(71, 35.6, 35.6, 0.56, 936, 32, (24,)),
    "rtx-4090": Gpu(165, 82.6, 82.6, 1.3, 1008, 32, (24,)),
    "rtx-5090": Gpu(209, 105, 105, 1.6, 1792, 64, (32,)),
    "rtx-a6000": Gpu(155, 77.4, 38.7, 0.6, 768, 32, (48,)),
    "rtx-6000-ada": Gpu(364, 182, 91.1, 1.4, 960, 32, (48,)),
}
_OTHER_BANDWIDTHS = {("a100", 40): 1555, ("a100-pcie", 40): 1555, ("gh200", 144): 4900}
_NOISE = re.compile(r"nvidia|tesla|geforce|rtx|generation|tensor ?core|gpus?|sxm\d?(?!\d*g)|sxm|hbm\de?")


def _key(words: str) -> tuple[str, ...]:
    """Reduce a name to its form, and its model followed by its memory. `A100-PCIE-40GB` has the form in between."""
    words = re.sub(r"[\W_]", "", _NOISE.sub("", words.lower()))
    rest = re.sub("pcie|nvl", "", words)
    return *re.findall("pcie|nvl", words), re.sub(r"(?<=\d)(gi?b|(?<!^a10)g)$", "", rest)


def find_gpu(name: str) -> tuple[str, Gpu] | None:
    """Look up a name such as `a100`, `A100-80GB` or `NVIDIA H100 80GB HBM3`. The result has one size of memory."""
    for model, gpu in GPUS.items():
        for size in gpu.gigabytes:
            is_usual = size == gpu.gigabytes[0]
            if _key(name) == _key(f"{model} {size}gb") or (is_usual and _key(name) == _key(model)):
                bandwidth = _OTHER_BANDWIDTHS.get((model, size), gpu.memory_bandwidth)
                found = gpu._replace(gigabytes=(size,), memory_bandwidth=bandwidth)
                return model if is_usual else f"{model}-{size}gb", found
    return None
