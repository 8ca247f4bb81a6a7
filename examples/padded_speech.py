"""Train a small speaker classifier on utterances of unequal length, and evaluate it.

    python -m examples.padded_speech [--eps 0.05] [--preset standard]

The data is Japanese Vowels (Kudo, Toyama and Shimbo 1999), as packaged by `pip install aeon`: nine
speakers, and 12 coefficients of linear prediction for each of an utterance's 7 to 29 frames.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch import nn

import jaxrobust as jrb


class Utterances(NamedTuple):
    x: torch.Tensor  # (rows, channels, frames), with zeros after each row's end.
    lengths: torch.Tensor
    y: torch.Tensor


def padded(series: Sequence[np.ndarray], labels: np.ndarray) -> Utterances:
    frames = [torch.tensor(one.T, dtype=torch.float32) for one in series]
    x = nn.utils.rnn.pad_sequence(frames, batch_first=True).transpose(1, 2)
    y = np.unique(labels, return_inverse=True)[1]
    return Utterances(x, torch.tensor(list(map(len, frames))), torch.tensor(y))


def spoken(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """True for each frame that is not padding, with shape (rows, 1, frames)."""
    return torch.arange(x.shape[-1]) < lengths[:, None, None]


class Speakers(nn.Module):
    """A convolution over time, averaged over each utterance's own frames."""

    def __init__(self, channels: int, speakers: int) -> None:
        super().__init__()
        self.convolution, self.head = nn.Conv1d(channels, 32, 3, padding=1), nn.Linear(32, speakers)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        features = self.convolution(x).relu() * spoken(x, lengths)
        return self.head(features.sum(-1) / lengths[:, None])


def trained(data: Utterances, steps: int = 300) -> Speakers:
    torch.manual_seed(0)
    network = Speakers(data.x.shape[1], int(data.y.max()) + 1)
    optimiser = torch.optim.AdamW(network.parameters(), lr=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(data.x, data.lengths), data.y).backward()
        optimiser.step()
    return network


def evaluate(network: Speakers, data: Utterances, eps: float, preset: str) -> jrb.EvaluationReport:
    x, lengths, y = data
    threat = jrb.Linf(eps, bounds=None, mask=jrb.PerRow(spoken(x, lengths)))
    model = jrb.from_torch(network)
    return jrb.evaluate(model, threat, x, y, context=lengths, preset=preset, key=jax.random.key(0))


def main() -> None:
    from aeon.datasets import load_japanese_vowels

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eps", type=float, default=0.05)
    parser.add_argument("--preset", default="standard")
    options = parser.parse_args()

    train, test = (padded(*load_japanese_vowels(split)) for split in ("train", "test"))
    print(evaluate(trained(train), test, options.eps, options.preset))


if __name__ == "__main__":
    main()
