"""Reading pandas frames and series, without importing pandas."""

import sys
from typing import Any

import numpy as np

from jaxrobust.errors import InputError


def is_pandas(value: Any) -> bool:
    """Whether it is a frame or a series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def column_names(value: Any) -> list[Any] | None:
    """A frame's columns, or `None` for anything else."""
    return list(value.columns) if is_pandas(value) and value.ndim == 2 else None


def labels_of(**values: Any) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """The name and the index of each series among some values."""
    series = ((name, v) for name, v in values.items() if is_pandas(v) and v.ndim == 1)
    return tuple((name, tuple(value.index)) for name, value in series)


def require_same_order(x: Any, other: Any, name: str) -> None:
    """Refuse tables whose indices show them to hold the same rows in different orders."""
    if not (is_pandas(x) and is_pandas(other)) or x.index.equals(other.index):
        return
    if len(x) == len(other) and x.index.is_unique and x.index.isin(other.index).all():
        raise InputError(
            f"{name} has the index of x in another order, but rows are paired by position. To pair "
            f"them by index, pass {name}.loc[x.index]. If the positions are right, pass "
            f"{name}.set_axis(x.index)."
        )


def to_numpy(table: Any, name: str) -> np.ndarray:
    """One array of a dtype that holds every column. A missing value becomes NaN."""
    if table.ndim == 1:
        # A series of labels is often categorical, and numbers are then its classes.
        return _numbers(table.astype(object) if table.dtype == "category" else table, name)
    columns = [_numbers(column, f"Column {label!r} of {name}") for label, column in table.items()]
    return np.stack(columns, axis=1) if columns else np.zeros(table.shape)


def _numbers(column: Any, name: str) -> np.ndarray:
    dtype = column.dtype
    if dtype.kind in "biuf":
        plain = np.dtype(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)))
        if column.isna().any():
            return column.to_numpy(np.promote_types(plain, np.float32), na_value=np.nan)
        return column.to_numpy(plain)
    present = column.dropna()
    if dtype.name == "object" and all(
        isinstance(v, int | float | np.number | np.bool) for v in present
    ):
        return np.array(column.where(column.notna(), np.nan).tolist())
    example = f", with values such as {present.iloc[0]!r}" if len(present) else ""
    raise InputError(
        f"{name} must hold numbers, but has dtype {dtype}{example}. Encode it: the columns that "
        "pd.get_dummies makes of a category go in the threat's one_hot, and class names become "
        "numbers with pd.factorize."
    )
