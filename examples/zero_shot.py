"""Evaluate `google/siglip-base-patch16-224` as a zero-shot classifier of CIFAR-10.

    python -m examples.zero_shot IMAGES.npz --rows 2

The file holds `x`, as 32 x 32 x 3 bytes, and the classes `y`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import jaxrobust as jrb

NAME = "google/siglip-base-patch16-224"
CLASSES = ["airplane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class ZeroShot(torch.nn.Module):
    """Scores an image against a caption for each class. It takes pixels in [0, 1]."""

    def __init__(self) -> None:
        super().__init__()
        siglip = AutoModel.from_pretrained(NAME)
        captions = [f"This is a photo of a {name}." for name in CLASSES]
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        tokens = tokenizer(captions, padding="max_length", return_tensors="pt")
        with torch.no_grad():
            texts = torch.nn.functional.normalize(siglip.text_model(**tokens).pooler_output)
            self.register_buffer("texts", texts * siglip.logit_scale.exp())
        self.vision = siglip.vision_model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pixels = torch.nn.functional.interpolate(2 * x - 1, 224, mode="bicubic")
        return torch.nn.functional.normalize(self.vision(pixels).pooler_output) @ self.texts.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--rows", type=int, default=1000)
    arguments = parser.parse_args()
    with np.load(arguments.images) as arrays:
        x = torch.tensor(arrays["x"][: arguments.rows]).permute(0, 3, 1, 2) / 255
        y = arrays["y"][: arguments.rows]
    module = ZeroShot().to("cuda" if torch.cuda.is_available() else "cpu").eval()
    report = jrb.evaluate(jrb.from_torch(module), jrb.Linf(4 / 255), x, y, key=0)
    print(report.with_class_names(CLASSES))


if __name__ == "__main__":
    main()
