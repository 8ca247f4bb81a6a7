"""Evaluate a classifier behind `google/ddpm-cifar10-32`, as DiffPure does (Nie et al. 2022).

    python -m examples.diffusion_purification DATA --rows 2

The purifier adds noise, and removes it with a sampler of `diffusers`. DATA has the CIFAR-10 images
and the classifier's weights that the benchmarks use.
"""

import argparse
from pathlib import Path

import torch
from diffusers import DDIMScheduler, UNet2DModel

import jaxrobust as jrb
from benchmarks.checkpoints import CHECKPOINTS
from benchmarks.torch_checkpoints import to_torch, torch_network

DENOISER = "google/ddpm-cifar10-32"
CLASSIFIER = CHECKPOINTS["cifar10_resnet2b_linf"]
NOISE_LEVEL = 100
"""Of the 1,000 that the denoiser was trained on."""


class Purified(torch.nn.Module):
    def __init__(self, classifier: torch.nn.Module, steps: int) -> None:
        super().__init__()
        self.denoiser = UNet2DModel.from_pretrained(DENOISER)
        self.sampler = DDIMScheduler.from_pretrained(DENOISER)
        self.sampler.set_timesteps(steps * 1000 // NOISE_LEVEL)
        self.levels = self.sampler.timesteps[-steps - 1 : -1]
        self.classifier = classifier

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        z = self.sampler.add_noise(2 * x - 1, torch.randn_like(x), self.levels[0])
        for level in self.levels:
            z = self.sampler.step(self.denoiser(z, level).sample, level, z).prev_sample
        return self.classifier((z + 1) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--steps", type=int, default=10, help="those of the sampler")
    parser.add_argument("--pgd", type=int, help="only so many steps of PGD, and no checks")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = to_torch(*CLASSIFIER.images(arguments.data, slice(arguments.rows)))
    module = Purified(torch_network(CLASSIFIER, arguments.data), arguments.steps).to(device).eval()
    short = {"attacks": jrb.PGD(arguments.pgd), "checks": False} if arguments.pgd else {}
    model = jrb.from_torch(module, stochastic=True)
    print(jrb.evaluate(model, jrb.Linf(8 / 255), x, y, key=0, **short))


if __name__ == "__main__":
    main()
