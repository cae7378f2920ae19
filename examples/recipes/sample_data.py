"""Small made-up data sets for the recipes. Whichever process comes first writes them, and the others wait."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock


@contextlib.contextmanager
def _once(folder: Path) -> Iterator[bool]:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "data.lock"):
        yield not (folder / "data.done").exists()
        (folder / "data.done").touch()


def scans(folder: Path, size: list[int], count: int = 6) -> list[dict[str, Path]]:
    """NIfTI images of two nested blobs with their labels, in two lengths, and stored mirrored, as many scans are."""
    import nibabel

    files = [{key: folder / f"{key}{number}.nii.gz" for key in ("image", "label")} for number in range(count)]
    with _once(folder) as is_new:
        for number, paths in enumerate(files if is_new else ()):
            generator, shape = np.random.default_rng(number), (*size[:2], size[2] + 4 * (number % 2))
            axes = np.meshgrid(*(np.linspace(-1, 1, each) for each in shape), indexing="ij", sparse=True)
            distance = np.sqrt(sum((axis - generator.uniform(-0.3, 0.3)) ** 2 for axis in axes))
            label = np.digitize(distance, [0.9, 0.6]).astype(np.uint8)
            image = (label + 0.3 * generator.normal(size=shape)).astype(np.float32)
            for key, values in (("image", image), ("label", label)):
                nibabel.save(nibabel.Nifti1Image(values, np.diag([-1.5, -1.5, 2.0, 1.0])), paths[key])
    return files


def weather(folder: Path, grid: list[int], steps: int) -> None:
    """`history.zarr`, with two waves that drift east, and an empty `forecast.zarr` of `steps` time steps."""
    import zarr

    with _once(folder) as is_new:
        if is_new:
            options = {"chunks": (1, 2, *(min(size // 3, 128) for size in grid)), "dtype": "float32"}
            history = zarr.create_array(folder / "history.zarr", shape=(6, 2, *grid), **options)
            zarr.create_array(folder / "forecast.zarr", shape=(steps, 2, *grid), **options)
            latitude, longitude = np.linspace(-1.5, 1.5, grid[0])[:, None], np.linspace(0, 2 * np.pi, grid[1], False)
            for time, field in np.ndindex(history.shape[:2]):
                history[time, field] = np.cos(latitude) * np.sin((field + 2) * (longitude - 0.1 * time) + latitude)
