"""The operators of `ai.onnx.ml` that scikit-learn's linear models and their preprocessing use."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.errors import InputError
from jaxrobust.importers.onnx.operators.reductions import l2_norm
from jaxrobust.importers.onnx.operators.table import choose, operator

_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": jnp.asarray,
    "SOFTMAX": jax.nn.softmax,
    "LOGISTIC": jax.nn.sigmoid,
}
_NORMS: dict[str, Callable[..., Array]] = {
    "MAX": jnp.max,
    "L1": lambda x, **options: jnp.sum(jnp.abs(x), **options),
    "L2": l2_norm,
}


@operator("ai.onnx.ml.LinearRegressor")
def _linear_regressor(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0.0,),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Array:
    scores = jnp.atleast_2d(x).astype(jnp.float32) @ _floats(coefficients).reshape(targets, -1).T
    return choose(_TRANSFORMS, post_transform, "post_transform")(scores + _floats(intercepts))


@operator("ai.onnx.ml.LinearClassifier")
def _linear_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0.0,),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[bytes] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    """A class that is named by a string is given by its position."""
    labels = classlabels_ints or range(len(classlabels_strings))
    if len(coefficients) != len(labels) * x.shape[-1]:
        raise InputError("it must have a row of coefficients for each class")
    scores = _linear_regressor(
        x,
        coefficients=coefficients,
        intercepts=intercepts,
        post_transform=post_transform,
        targets=len(labels),
    )
    return jnp.asarray(np.array(labels))[scores.argmax(1)], scores


@operator("ai.onnx.ml.Scaler")
def _scaler(x: Array, *, offset: Sequence[float], scale: Sequence[float]) -> Array:
    return ((x - _floats(offset)) * _floats(scale)).astype(jnp.float32)


@operator("ai.onnx.ml.Normalizer")
def _normalizer(x: Array, *, norm: str = "MAX") -> Array:
    size = choose(_NORMS, norm, "norm")(x, axis=-1, keepdims=True)
    return (x / jnp.where(size == 0, 1, size)).astype(jnp.float32)


@operator("ai.onnx.ml.Imputer")
def _imputer(
    x: Array, *, imputed_value_floats: Sequence[float], replaced_value_float: float = 0.0
) -> Array:
    missing = jnp.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    return jnp.where(missing, _floats(imputed_value_floats), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def _array_feature_extractor(x: Array, indices: Array) -> Array:
    return jnp.take(jnp.atleast_2d(x), indices.ravel(), axis=-1)


def _floats(values: Sequence[float]) -> np.ndarray:
    return np.array(values, np.float32)
