"""AutoAttack's interface, so that a script moves to jaxrobust by changing one import."""

import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.api.evaluate import evaluate
from jaxrobust.arrays import as_array, count
from jaxrobust.core.screening import differs, is_distribution
from jaxrobust.errors import InputError
from jaxrobust.importers.pytorch.tensors import like
from jaxrobust.importers.wrappers import from_torch
from jaxrobust.models.model import Model, Output
from jaxrobust.reports.evaluation import EvaluationReport
from jaxrobust.stages.ensemble import VERSIONS, Ensemble
from jaxrobust.stages.presets import AUTOATTACK
from jaxrobust.threats import L1, L2, Linf

_NORMS = {"Linf": Linf, "L2": L2, "L1": L1}
_VERSIONS = (*VERSIONS, "custom", "fast")
_PROBED_ROWS = 4
_PROBED_DRAWS = 32
"""A defence that picks one of a few models gives the same outputs on several draws."""


class UntrustedFigureWarning(UserWarning):
    """The accuracy on the examples that were returned may be too high."""


class AutoAttack:
    """The constructor and methods of Croce and Hein's AutoAttack, on tensors.

    jaxrobust's checks run after the ensemble, and warn if its figure cannot be trusted.

    Args:
        model: A module, or any function from a tensor in [0, 1] to logits.
        norm: `"Linf"`, `"L2"` or `"L1"`.
        eps: The radius.
        seed: Decides every draw. By default each call has a new one.
        verbose: Whether to show progress, and print the report.
        attacks_to_run: With `version="custom"`, some of `"apgd-ce"`, `"apgd-dlr"`, `"apgd-t"`,
            `"fab"`, `"fab-t"` and `"square"`.
        version: `"standard"`, `"plus"` or `"rand"` for a published ensemble, `"custom"`, or
            `"fast"` for jaxrobust's own search, whose figure is not AutoAttack's.
        is_tf_model: It must be false.
        device: Not needed, since the module runs where its weights are.
        log_path: A file that each report is added to.

    Attributes:
        apgd: Has `n_iter`, `n_restarts` and `eot_iter`.
        apgd_targeted: Has those and `n_target_classes`.
        fab: Has `n_iter`, `n_restarts` and `n_target_classes`.
        square: Has `n_queries`, `n_restarts` and `p_init`.
        report: The `EvaluationReport` of the last run.
    """

    def __init__(
        self,
        model: Any,
        norm: str = "Linf",
        eps: float = 0.3,
        seed: int | None = None,
        verbose: bool = True,
        attacks_to_run: list[str] | None = None,
        version: str = "standard",
        is_tf_model: bool = False,
        device: Any = "cuda",
        log_path: str | Path | None = None,
    ) -> None:
        if norm not in _NORMS:
            raise InputError(f"norm must be one of {list(_NORMS)}: got {norm!r}.")
        if attacks_to_run and version != "custom":
            raise InputError(f'{version!r} chooses its own attacks. Pass version="custom".')
        if is_tf_model:
            raise InputError("Wrap a TensorFlow model with jrb.from_numpy, and call jrb.evaluate.")
        self.model = model
        self.norm = norm
        self.epsilon = eps
        self.seed = seed
        self.verbose = verbose
        self.device = device
        self.log_path = log_path
        self.report: EvaluationReport | None = None
        self.set_version(version)
        if attacks_to_run:
            self.attacks_to_run = list(attacks_to_run)
        if log_path is not None:  # One that cannot be written must not fail at the end of a run.
            Path(log_path).touch()

    def run_standard_evaluation(
        self,
        x_orig: Any,
        y_orig: Any,
        bs: int = 250,
        return_labels: bool = False,
        state_path: str | Path | None = None,
    ) -> Any:
        """The examples, on the device of `x_orig`. A row that was not flipped is its clean input.

        Args:
            x_orig: The inputs.
            y_orig: Their classes.
            bs: Not needed, since the batch is chosen for the device, and narrowed if it must be.
            return_labels: Whether to give the model's class for each example too.
            state_path: A folder in which the run is kept, and from which it goes on.
        """
        ensemble = self._ensemble()
        return self._run(ensemble, x_orig, y_orig, return_labels, state_path, checks=True)

    def run_standard_evaluation_individual(
        self, x_orig: Any, y_orig: Any, bs: int = 250, return_labels: bool = False
    ) -> dict[str, Any]:
        """The examples of each attack by itself, by name. No checks are run."""
        if self.version == "fast":
            raise InputError('version="fast" is one search. Call run_standard_evaluation.')
        alone = {n: replace(self._ensemble(), attacks_to_run=[n]) for n in self.attacks_to_run}
        return {
            name: self._run(ensemble, x_orig, y_orig, return_labels, None, checks=False)
            for name, ensemble in alone.items()
        }

    def clean_accuracy(self, x_orig: Any, y_orig: Any, bs: int = 250) -> float:
        """The share of the inputs that the model gets right, in batches of `bs`."""
        x = as_array(x_orig, "x_orig")
        size = int(count(bs, "bs"))
        outputs = self._as_it_is()
        classes = [outputs(x[at : at + size], at).argmax(1) for at in range(0, len(x), size)]
        return float(np.mean(np.concatenate(classes) == as_array(y_orig, "y_orig")))

    def get_logits(self, x: Any) -> Any:
        """The model's own outputs."""
        return self.model(x)

    def set_version(self, version: str = "standard") -> None:
        """Take the attacks and the settings of a version."""
        if version not in _VERSIONS:
            raise InputError(f"version must be one of {list(_VERSIONS)}: got {version!r}.")
        ensemble = Ensemble.published(version, self.norm)
        self.version = version
        self.attacks_to_run = list(ensemble.attacks_to_run)
        self.apgd = ensemble.apgd
        self.apgd_targeted = ensemble.apgd_targeted
        self.fab = ensemble.fab
        self.square = ensemble.square

    def _ensemble(self) -> Ensemble:
        return Ensemble(*(getattr(self, field.name) for field in fields(Ensemble)))

    def _as_it_is(self) -> Callable[[Any, int], np.ndarray]:
        """The model's outputs for a batch and a seed."""
        model = from_torch(self.model, stochastic=True, compile=False)
        return lambda x, seed: np.asarray(model(jnp.asarray(x), jax.random.key(seed)), np.float32)

    def _run(
        self, ensemble: Ensemble, x: Any, y: Any, with_labels: bool, folder: Any, *, checks: bool
    ) -> Any:
        seed = self.seed
        if seed is None:  # A run that is kept needs the same draws when it goes on.
            seed = 0 if folder else int(np.random.default_rng().integers(2**32))
        self.report = report = evaluate(
            self._wrapped(as_array(x, "x_orig")[:_PROBED_ROWS]),
            _NORMS[self.norm](self.epsilon),
            x,
            y,
            key=seed,
            preset=self._preset(ensemble),
            adapt=self.version == "fast",
            checks=checks,
            folder=folder,
            progress=None if self.verbose else False,
        )
        examples = report.examples
        assert report.flipped_by_checks is not None
        left_out = report.flipped_by_checks & (self.version != "fast")
        flipped = examples.success & ~left_out
        if checks:
            self._tell(report, int(left_out.sum()))
        chosen = flipped.reshape(-1, *[1] * (report.inputs.x.ndim - 1))
        x_adv = like(x, np.where(chosen, examples.x_adv, as_array(x, "x_orig")))
        if not with_labels:
            return x_adv
        assert examples.prediction is not None
        assert examples.clean_prediction is not None
        return x_adv, like(y, np.where(flipped, examples.prediction, examples.clean_prediction))

    def _preset(self, ensemble: Ensemble) -> Any:
        if self.version == "fast" and not ensemble.attacks_to_run:
            return "standard"
        if self.version == "fast" or not ensemble.attacks_to_run:
            raise InputError('attacks_to_run must name some attacks, unless version is "fast".')
        stages = ensemble.stages()
        standard = Ensemble.published("standard", self.norm).stages()
        return AUTOATTACK if eqx.tree_equal(stages, standard) else stages

    def _wrapped(self, x: Any) -> Model:
        """AutoAttack takes any model as it comes, and only warns of randomness or a softmax."""
        call = self._as_it_is()
        outputs = call(x, 0)
        is_random = any(differs(call(x, seed), outputs).any() for seed in range(1, _PROBED_DRAWS))
        if is_random and self.version != "fast" and self.apgd.eot_iter == 1:
            _warn('The model is random, and these attacks see one draw. Use version="rand".')
        if is_softmax := bool(is_distribution(outputs).all()):
            _warn("The model ends in a softmax, so its logarithms are attacked. Return the logits.")
        output: Output = "probabilities" if is_softmax else "logits"
        return from_torch(self.model, stochastic=is_random, output=output)

    def _tell(self, report: EvaluationReport, missed: int) -> None:
        if self.verbose:
            print(report)
        if self.log_path is not None:
            with Path(self.log_path).open("a", encoding="utf-8") as log:
                print(report, file=log)
        advice = ' Try version="fast", which repairs a masked gradient.' * (self.version != "fast")
        if not report.reportable:
            first = next(check for check in report.checks.values() if check.withholds)
            _warn(f"The figure cannot be trusted. {first.finding}{advice}")
        elif missed:
            _warn(
                f"The checks flipped {missed} row(s) that the ensemble left. They are not among "
                "the examples returned, but are in report.examples."
            )


def _warn(message: str) -> None:
    warnings.warn(message, UntrustedFigureWarning, stacklevel=5)
