"""`Resize` and `Upsample`: where ONNX puts each output pixel."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrobust.errors import InputError
from jaxrobust.importers import resize
from jaxrobust.importers.onnx.operators.table import choose, operator

_KERNELS: dict[str, Literal["linear", "cubic"] | None] = {
    "nearest": None,
    "linear": "linear",
    "cubic": "cubic",
}
_ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize", since=11, static=("roi", "scales", "sizes"))
def _resize(
    x: Array,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    """`roi` and `extrapolation_value` concern only `tf_crop_and_resize`, which is refused."""
    axes, kernel = axes or range(x.ndim), choose(_KERNELS, mode, "mode")
    if kernel and not jnp.issubdtype(x.dtype, jnp.floating):
        raise InputError(f"mode={mode!r} is supported only for floats")
    lengths = np.array([x.shape[axis] for axis in axes], np.float32)
    targets = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    for axis, size, scale in zip(axes, *targets, strict=True):
        if size == x.shape[axis] and scale == 1:
            continue
        at = _positions(coordinate_transformation_mode, x.shape[axis], size, scale)
        if kernel is None:
            x = resize.nearest(x, axis, choose(_ROUNDING, nearest_mode, "nearest_mode")(at))
        else:
            x = resize.interpolate(
                x,
                axis,
                at,
                kernel,
                cubic_coefficient=cubic_coeff_a,
                stretch=max(1 / float(scale), 1) if antialias else 1,
                exclude_outside=bool(exclude_outside),
            )
    return x


@operator("Upsample", static=("scales",))
@operator("Resize", static=("scales",))
def _upsample(x: Array, scales: Sequence[float], *, mode: str = "nearest") -> Array:
    """Opset 10 leaves the rounding open. onnxruntime rounds up along an axis that shrinks."""
    for axis, scale in enumerate(scales):
        x = _resize(
            x,
            scales=[scale],
            axes=[axis],
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x


def _targets(
    lengths: np.ndarray, scales: Sequence[float] | None, sizes: Sequence[int] | None, policy: str
) -> tuple[list[int], np.ndarray]:
    """Each axis's new length and scale. As in onnxruntime, float32 decides close calls."""
    if not sizes:
        if not scales:
            raise InputError("it has neither scales nor sizes")
        factors = np.array(scales, np.float32)
        return (lengths * factors).astype(int).tolist(), factors
    factors = np.array(sizes, np.float32) / lengths
    policies = {"stretch": factors, "not_larger": factors.min(), "not_smaller": factors.max()}
    factors = np.broadcast_to(choose(policies, policy, "keep_aspect_ratio_policy"), lengths.shape)
    return (lengths * factors + 0.5).astype(int).tolist(), factors


def _positions(mode: str, length: int, size: int, scale: np.float32) -> np.ndarray:
    pixels = np.arange(size, dtype=np.float32)
    centres = (pixels + 0.5) / scale - 0.5
    modes = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + (length - size / scale) / 2,
        "pytorch_half_pixel": centres if size > 1 else pixels,
        "tf_half_pixel_for_nn": (pixels + 0.5) / scale,
        "align_corners": pixels * (length - 1) / max(size - 1, 1),
        "asymmetric": pixels / scale,
    }
    return choose(modes, mode, "coordinate_transformation_mode")
