"""Decode a clip with the Wan VAE of diffusers. Its frame cache stays split, and the result has no seams.

torchrun --standalone --nproc-per-node 2 examples/recipes/wan_decode.py

A small VAE with random weights stands in for the real one. In a pipeline, make the same change to `pipe.vae`.
"""

import os

import torch
from diffusers import AutoencoderKLWan

import spmd_compiler

DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


def small_vae(width: int = 4, stages: int = 2) -> AutoencoderKLWan:
    torch.manual_seed(0)
    shape = {"dim_mult": [1, 2, 4, 4][:stages], "temperal_downsample": [False, True, True][1 - stages :]}
    vae = AutoencoderKLWan(width, z_dim=4, num_res_blocks=1, scale_factor_spatial=2 ** (stages - 1), **shape)
    return vae.to(DEVICE).eval()


def main() -> None:
    vae = small_vae()
    # `decode` calls the decoder once for each latent frame. So the compiled graphs serve clips of any length.
    vae.decoder = spmd_compiler.compile(vae.decoder, shard=-1, strict=True)
    with torch.no_grad():
        video = vae.decode(torch.randn(1, 4, 4, 6, 11).to(DEVICE)).sample
    for frame in video.unbind(2):
        print(f"roughness {frame.diff().abs().mean().item():.6f}")


if __name__ == "__main__":
    main()
