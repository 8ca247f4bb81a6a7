"""The model pytree: a function that is static, and weights that are traced."""

import abc
import copy
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrobust.arrays import batch_shapes, float_leaf, widen
from jaxrobust.errors import InputError
from jaxrobust.models.layouts import Shape, advising_on_layout
from jaxrobust.models.snapshot import ROWS, Snapshot
from jaxrobust.program.compat import under_transformation
from jaxrobust.program.interpreter import trace

Output = Literal["logits", "probabilities", "binary_logit"]


class Static:
    """Holds any object as part of a pytree's structure. An unhashable one compares by identity.

    With a `key`, it compares by that alone.
    """

    def __init__(self, value: Any, key: Hashable = None) -> None:
        self.value = value
        if key is None:
            leaves, structure = jax.tree.flatten(value)
            key = structure, tuple(map(_comparable, leaves))
        self._key = key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", type(self.value).__name__)


def _comparable(leaf: Any) -> Any:
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), leaf


class Translation(abc.ABC):
    """The function of a model that was translated from an object that can still change."""

    @abc.abstractmethod
    def __call__(self, *arguments: Any) -> Any:
        """Called as any model's function is."""

    @abc.abstractmethod
    def current(self, model: "Model", x: Any) -> "Model":
        """`model`, which has this function, brought up to date. See `Model.current`."""

    @abc.abstractmethod
    def original(self) -> "Model":
        """A model that calls the object itself, on the host."""

    def faster(self, model: "Model", x: Any) -> "Model | None":
        """Such a model, if it is known to be faster than `model` on rows like those of `x`."""
        return None


class Model(eqx.Module):
    """A batched model whose weights are pytree leaves. Build one with a `from_` function.

    Attributes:
        weights: The arrays among the parameters.
        context: What `given` bound it to.
        constants: Once it is `traced`, the arrays that its function closes over.
        snapshot: Once it is `traced`, what its function was then.
        stochastic: Whether a call needs a key.
        output: What the wrapped function returns. A call always gives logits.
        on_host: Whether it runs outside JAX, through a callback.
        nearby_points: At how many points its derivative is taken, if it is an average of some.
        wraps: Whether a context goes to the models among its parameters, and not to its function.
    """

    weights: PyTree
    context: PyTree
    constants: tuple[Array, ...]
    snapshot: Snapshot | None = eqx.field(static=True)
    function: Static = eqx.field(static=True)
    settings: Static | None = eqx.field(static=True)
    stochastic: bool = eqx.field(static=True)
    output: Output = eqx.field(static=True)
    on_host: bool = eqx.field(static=True)
    nearby_points: int = eqx.field(static=True)
    wraps: bool = eqx.field(static=True)

    def __init__(
        self,
        fn: Callable[..., Any],
        params: PyTree = None,
        *,
        stochastic: bool = False,
        output: Output = "logits",
        on_host: bool = False,
        nearby_points: int = 0,
        wraps: bool = False,
    ) -> None:
        if not callable(fn):
            raise InputError(f"fn must be a function of a batch: got a {type(fn).__name__}.")
        if output not in get_args(Output):
            raise InputError(f"output must be one of {get_args(Output)}: got {output!r}.")
        self.weights, settings = eqx.partition(params, eqx.is_array)
        self.function = Static(fn)
        self.settings = None if params is None else Static(settings)
        self.stochastic, self.output, self.on_host = stochastic, output, on_host
        self.nearby_points, self.wraps, self.context = nearby_points, wraps, None
        self.constants = ()
        self.snapshot = None

    def __call__(
        self,
        x: Float[Array, "rows *features"],
        key: PRNGKeyArray | None = None,
        *,
        context: PyTree = None,
    ) -> Float[Array, "rows classes"]:
        """Logits for a batch. A deterministic model ignores `key`."""
        model = self if context is None else self.given(context)
        return to_logits(model.raw(x, key), self.output, len(x))

    def given(self, context: PyTree) -> "Model":
        """The model as a function of `x` alone, for one batch.

        Args:
            context: Arrays with an entry for each row of the batch, or one entry for all rows.
                `None` undoes an earlier call.
        """
        return self if context is self.context else self._replace(context=context)

    def raw(self, x: Float[Array, "rows *features"], key: PRNGKeyArray | None = None) -> Any:
        """What the wrapped function returns."""
        if self.stochastic and key is None:
            raise InputError("This model is stochastic, so call it as model(x, key).")
        if self.snapshot is None:
            model = self.current() if isinstance(self.function.value, Translation) else self
            return model._call(x, key)
        if not under_transformation():
            return self._call(x, key)
        key = key if self.stochastic else None  # One that is not used would ask for another trace.
        return self.snapshot.call(Model._call, self.constants, self._replace(constants=()), x, key)

    def _call(self, x: Array, key: PRNGKeyArray | None) -> Any:
        model = self
        arguments = [x]
        if self.context is not None and self.wraps:
            model = model._with_parts(lambda part: part.given(self.context))
        elif self.context is not None:
            arguments.append(_for_rows(self.context, len(x)))
        params = [] if model.settings is None else [model._params()]
        function, keys = model.function.value, [key] * self.stochastic
        try:
            return function(*params, *arguments, *keys)
        except TypeError:
            names = ["params"] * len(params) + ["x", "context"][: len(arguments)]
            _require_signature(function, names + ["key"] * len(keys))
            raise

    def current(self, x: Any = None) -> "Model":
        """The model with the weights that a wrapped PyTorch module has now, or else itself.

        Every entry point calls this, and so does a direct call of the model. Call it yourself
        before you pass a model to your own jitted function.

        Args:
            x: A batch, or just its shape and dtype. With it the module is translated at once, so
                `on_host` and `note` are final. Without it, that waits for the first call.
        """
        if self.snapshot is not None:
            return self
        if isinstance(function := self.function.value, Translation):
            return function.current(self, x).given(self.context)
        if x is not None and hasattr(function, "meet"):
            function.meet(x, self.context)  # A host function learns its output's shape by a call.
        return self._with_parts(lambda part: part.current())

    def traced(self, x: Any) -> "Model":
        """The model as it is now, for examples like those of `x`, in the form that programs take.

        It equals any other with the same jaxpr, and the arrays that it closes over are leaves. So
        a compiled program is reused whenever it can be, and is never out of date.
        """
        model = self.current(batch_shapes(x, ROWS))
        if model.is_traced():
            return model
        snapshot = model.take_snapshot(x)
        return model._replace(
            snapshot=snapshot,
            constants=snapshot.constants,
            function=Static(model.function.value, snapshot),
            settings=model.settings and Static(model.settings.value, snapshot),
        )

    def take_snapshot(self, x: Any) -> Snapshot:
        """Trace the function as it is now. The weights may be only shapes."""
        return Snapshot(functools.partial(self._trace_through, x))

    @property
    def original(self) -> "Model | None":
        """For a translated model, one that calls the module itself, on the host."""
        if isinstance(function := self.function.value, Translation):
            return function.original().given(self.context)
        model = self._with_parts(lambda part: part.original or part)
        return None if model is self else model

    def faster_original(self, x: Any) -> "Model | None":
        """`original`, if that is known to be the faster. It cannot be smoothed or repaired."""
        function = self.function.value
        faster = function.faster(self, x) if isinstance(function, Translation) else None
        return faster and faster.given(self.context)

    @property
    def note(self) -> str:
        """Whether it was translated or is called on the host, and why. Empty for a JAX model."""
        notes = [getattr(self.function.value, "note", ""), *(part.note for part in self.parts())]
        return " ".join(dict.fromkeys(filter(None, notes)))

    def predict_rows(
        self, x: Float[Array, "rows *features"], keys: PRNGKeyArray | None
    ) -> Float[Array, "rows classes"]:
        """Logits with one key a row, so that no row's draw depends on its batch-mates."""
        if not self.stochastic:
            return self(x)

        def one(row: tuple[Array, PRNGKeyArray | None, PyTree]) -> Array:
            point, key, context = row
            return self.given_row(context)(point[None], key)[0]

        rows = x, keys, _for_rows(self.context, len(x))
        try:
            return jax.vmap(one)(rows)
        except NotImplementedError:  # Such as a callback that was given no vmap_method.
            return jax.lax.map(one, rows)

    def wrapped(self, fn: Callable[..., Any], *others: Any, **flags: Any) -> "Model":
        """The model `fn((self, *others), x)`, which hands its context on to this one.

        Unless `flags` say otherwise, it takes a key if this one does, and runs where this one does.
        """
        flags = {"stochastic": self.stochastic, "on_host": self.on_host} | flags
        return Model(fn, (self.given(None), *others), wraps=True, **flags).given(self.context)

    def parts(self) -> list["Model"]:
        """The models among its parameters."""
        return list(filter(is_model, jax.tree.leaves(self._params(), is_leaf=is_model)))

    def given_row(self, context: PyTree) -> "Model":
        """`given`, for one row's context without the row axis, as inside `vmap`."""
        return self.given(jax.tree.map(lambda leaf: leaf[None], context))

    def is_traced(self) -> bool:
        """Whether `traced` has nothing to do.

        A function on the host is called anew each time, and a wrapper closes over nothing.
        """
        if self.snapshot is not None:
            return True
        return all(part.is_traced() for part in self.parts()) if self.wraps else self.on_host

    def _trace_through(self, x: Any, snapshot: Snapshot, rows: int) -> None:
        def key() -> PRNGKeyArray | None:
            return jax.random.key(0, impl="threefry2x32") if self.stochastic else None

        def forward(model: Model, x: Array) -> Array:
            outputs = snapshot.call(Model._call, (), model._replace(constants=()), x, key())
            return to_logits(outputs, model.output, rows)

        def attempt(shape: Shape) -> None:
            example = jax.tree.map(shape_and_dtype, self), jax.ShapeDtypeStruct(shape, x.dtype)
            trace(lambda model, x: model._call(x, key()), *example)

        batch, context = batch_shapes((x, self.context), rows)
        with advising_on_layout(batch.shape, attempt):
            trace(forward, jax.tree.map(shape_and_dtype, self.given(context)), batch)

    def _replace(self, **changes: Any) -> "Model":
        model = copy.copy(self)
        for name, value in changes.items():
            object.__setattr__(model, name, value)
        return model

    def _params(self) -> PyTree:
        return None if self.settings is None else eqx.combine(self.weights, self.settings.value)

    def _with_parts(self, change: Callable[["Model"], "Model"]) -> "Model":
        """The model with each of its parts changed, or itself if none of them is."""
        leaves, structure = jax.tree.flatten(self._params(), is_leaf=is_model)
        changed = [change(leaf) if is_model(leaf) else leaf for leaf in leaves]
        if all(new is old for new, old in zip(changed, leaves, strict=True)):
            return self
        return Model(
            self.function.value,
            jax.tree.unflatten(structure, changed),
            stochastic=self.stochastic,
            output=self.output,
            on_host=self.on_host or any(part.on_host for part in filter(is_model, changed)),
            nearby_points=self.nearby_points,
            wraps=self.wraps,
        ).given(self.context)


def shape_and_dtype(array: Any) -> jax.ShapeDtypeStruct:
    """An array as a trace sees it, less its sharding."""
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)


def is_model(node: Any) -> bool:
    """For `is_leaf`, so that a walk over a pytree keeps each model whole."""
    return isinstance(node, Model)


def from_function(
    fn: Callable[..., Any],
    params: PyTree = None,
    *,
    stochastic: bool = False,
    output: Output = "logits",
) -> Model:
    """Wrap a batched JAX function as a model.

    Every entry point traces `fn` anew, so it sees the weights and settings that `fn` closes over
    as they are then. New weights reuse the compiled attack.

    Args:
        fn: Called as `fn(x)`, or as `fn(params, x)`. The call's `context`, if it has one, follows
            `x`, and a key comes last if `stochastic`.
        params: Any pytree.
        stochastic: Whether the model is random at inference.
        output: `"logits"`, `"probabilities"`, or `"binary_logit"` for one score a row that is
            positive for class 1.

    Examples:
        >>> model = from_function(lambda w, x: x @ w, jnp.ones(3), output="binary_logit")
        >>> model(jnp.ones((1, 3))).tolist()
        [[0.0, 3.0]]
    """
    params = jax.tree.map(
        lambda leaf: float_leaf(leaf, "a parameter") if type(leaf) is float else leaf,
        params,
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )
    return Model(fn, params, stochastic=stochastic, output=output)


def require_model(model: Any, name: str = "model", x: Any = None, context: PyTree = None) -> Model:
    """The model as it is now, `traced` for `x`. Without `x`, it is only checked.

    What is not wrapped is refused: how to call it would be a guess.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"{name} is a {type(model).__name__}. Wrap it first, with jrb.from_function, "
            "from_nnx, from_linen, from_equinox, from_torch or from_numpy."
        )
    if model.context is not None:
        raise InputError(
            f"{name} is bound to one batch's context, which would not follow the rows. Pass the "
            "model as it was before `given`, and the context as context=."
        )
    if x is None:
        return model
    return model.given(context).traced(x).given(None)


def _require_signature(function: Any, names: list[str]) -> None:
    """Explain a call that failed, if its arguments were the cause."""
    if not inspect.isfunction(function):
        return
    try:
        (signature := inspect.signature(function)).bind(*names)
    except TypeError:
        raise InputError(
            f"The model {function.__name__}{signature} cannot be called with ({', '.join(names)}). "
            "It gets params if it was given some, a key if it is stochastic, and a context if "
            "context= or the batches give one. So does any detector, surrogate or features."
        ) from None


def _for_rows(context: PyTree, rows: int) -> PyTree:
    def spread(leaf: Any) -> Any:
        if jnp.shape(leaf)[:1] not in ((1,), (rows,)):
            raise InputError(
                f"context has an array of shape {jnp.shape(leaf)}, for a batch of {rows} rows. "
                "Each of its arrays needs one entry a row."
            )
        return leaf if len(leaf) == rows else jnp.broadcast_to(leaf, (rows, *leaf.shape[1:]))

    return jax.tree.map(spread, context)


def to_logits(outputs: Any, kind: Output, rows: int) -> Array:
    """The logits, from what a model's function gave for so many rows."""
    if not eqx.is_array(outputs):
        raise InputError(
            f"The model returned a {type(outputs).__name__}, not one array. "
            "Wrap it in a function that picks out the logits."
        )
    if outputs.shape[:1] != (rows,):
        raise InputError(
            f"The model returned shape {outputs.shape} for a batch of {rows}. It must keep the "
            "batch axis: vmap a function of one example, and give squeeze an axis."
        )
    if not jnp.issubdtype(outputs.dtype, jnp.floating):
        raise InputError(
            f"The model returned {outputs.dtype}, which looks like labels. Return its scores."
        )
    if kind == "probabilities":
        if outputs.size == rows:
            outputs = widen(outputs).reshape(rows, 1)
            outputs = jnp.concatenate([1 - outputs, outputs], axis=1)
        probabilities = widen(outputs)
        return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))
    if kind == "binary_logit":
        if outputs.size != rows:
            raise InputError(
                f'output="binary_logit" needs one score a row, but got shape {outputs.shape}. '
                'Use output="logits".'
            )
        score = outputs.reshape(rows)
        return jnp.stack([jnp.zeros_like(score), score], axis=1)
    return jnp.asarray(outputs)
