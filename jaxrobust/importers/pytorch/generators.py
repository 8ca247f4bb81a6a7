"""The random number generators that a module may draw from."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from jaxrobust.importers.pytorch.contents import Contents
from jaxrobust.importers.pytorch.tensors import map_leaves, to_numpy


class Generators:
    """The global ones of PyTorch, NumPy and Python, and those that a module holds."""

    def __init__(self, contents: Contents) -> None:
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._all = [torch.default_generator, *gpus, np.random, random, *contents.generators]

    def states(self) -> list[Any]:
        """What `restore` takes."""
        return list(map(_state, self._all))

    def restore(self, states: list[Any]) -> None:
        """Put each generator back where it was."""
        for generator, state in zip(self._all, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(state)

    def position(self) -> bytes:
        """Changes whenever one of them is seeded, or really draws a number."""
        return pickle.dumps(map_leaves(to_numpy, torch.Tensor, self.states()))

    @contextlib.contextmanager
    def seeded(self, seed: int | None) -> Iterator[None]:
        """Draw from a seed, if there is one, and leave the generators as they were."""
        if seed is None:
            yield
            return
        states = self.states()
        seeds = np.random.SeedSequence(seed).generate_state(len(self._all)).tolist()
        for generator, own in zip(self._all, seeds, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                (getattr(generator, "manual_seed", None) or generator.seed)(own)
        try:
            yield
        finally:
            self.restore(states)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()
