import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrobust as jrb
from jaxrobust.checks.gradient.verdict import gradient_verdict
from jaxrobust.checks.model import Gradient
from jaxrobust.core.problem import read_problem
from jaxrobust.core.search import begin
from tests.models import KEY, affine, cnn, convnet, linear, linear_params, noisy_affine, peer
from tests.rounding import BFLOAT16, TF32, rounded_cnn

MODEL, X, Y = cnn()


@jax.jit
def true_gradient(x, y):
    return jax.grad(lambda x: jrb.cross_entropy(MODEL(x), y).sum())(x)


def with_fault(fault, seed=0, x=X, y=Y):
    return jrb.check_gradient(
        MODEL, x, y, key=jax.random.key(seed), loss_gradient=lambda x, y: fault(true_gradient(x, y))
    )


def behind(stage):
    return jrb.from_function(lambda w, x: convnet(w, stage(x)), MODEL.weights)


FAULTS = [
    ("zero", lambda g: 0 * g),
    ("non_finite", lambda g: g.at[0, 0, 0, 0].set(jnp.inf)),
    ("shape", lambda g: g.transpose(0, 3, 1, 2)),
    ("layout", lambda g: g.swapaxes(1, 2)),
    ("layout", lambda g: g[..., ::-1]),
    ("layout", lambda g: g.transpose(0, 3, 1, 2).reshape(g.shape)),
    ("sign", lambda g: -g),
    ("batch_mean", lambda g: g / len(g)),
    ("scale", lambda g: g / 4),
    ("scale", lambda g: g * 1.15),
    ("scale", lambda g: g * jnp.array([0.2, 0.3, 0.45])),
    ("row_coupling", lambda g: g - g.mean(0)),
    ("row_coupling", lambda g: jnp.roll(g, 1, 0)),
    ("mismatch", lambda g: g.at[..., 1].set(0)),
    ("mismatch", lambda g: g.at[:, :4, 8:].multiply(-1)),
    ("mismatch", jnp.sign),
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("cause", "fault"), FAULTS)
def test_each_fault_is_named(cause, fault, seed):
    check = with_fault(fault, seed)
    assert (check.verdict, check.cause) == ("fail", cause)
    assert check.next_step


@pytest.mark.parametrize("seed", range(10))
def test_a_sound_gradient_passes_within_its_budget(seed):
    check = with_fault(lambda g: g, seed)
    assert (check.verdict, check.cause) == ("pass", None)
    assert check.evidence["coordinates"] == 48
    assert check.evidence["forwards"] <= 400


def test_the_evidence_holds_the_factors():
    assert with_fault(lambda g: -g).evidence["loss_rose_downhill"] == 4
    mean = with_fault(lambda g: g / len(g), x=X[:1], y=Y[:1]).evidence
    assert mean["factors"] == pytest.approx([1 / size for size in mean["batch_sizes"]], rel=0.02)
    channels = with_fault(lambda g: g * jnp.array([0.2, 0.3, 0.45])).evidence
    assert channels["factors"] == pytest.approx([0.2, 0.3, 0.45], rel=0.02)


def test_inputs_come_from_right_and_wrong_rows():
    y = Y.copy()
    y[[5, 20]] = (y[[5, 20]] + 1) % 5
    rows = set(jrb.check_gradient(MODEL, X, y, key=KEY).evidence["rows"])
    assert len(rows) == 4
    assert rows & {5, 20}


def test_a_detached_step_is_told_from_a_saturated_softmax():
    detached = jrb.check_gradient(behind(jax.lax.stop_gradient), X, Y, key=KEY)
    assert (detached.cause, detached.evidence["reason"]) == ("zero", "detached")
    confident, x, y = linear(scale=1e6)
    saturated = jrb.check_gradient(confident, x, y, key=KEY)
    assert (saturated.cause, saturated.evidence["reason"]) == ("zero", "saturated")
    other_loss = jrb.check_gradient(confident, x, y, key=KEY, loss=jrb.margin)
    assert (other_loss.verdict, other_loss.evidence["loss"]) == ("pass", "margin")


@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_ties_and_clipping_bounds_are_no_fault(bounds):
    flat = np.zeros_like(X[:8])
    flat[:, 4:8] = 1
    model = behind(lambda x: jnp.clip(x, 0, 1))
    check = jrb.check_gradient(model, flat, Y[:8], key=KEY, bounds=bounds)
    assert check.verdict == "pass"
    assert check.evidence["forwards"] <= 400


def test_no_point_leaves_the_bounds_and_the_passes_are_counted():
    seen, params = [], linear_params()
    _, x, y = linear()

    def predict(x):
        seen.append(x)
        return affine(params, x)

    model = jrb.from_numpy(predict, vjp=lambda x, cotangent: cotangent @ params[0].T)
    check = jrb.check_gradient(model, np.round(x), y, key=KEY, bounds=(0, 1))
    points = np.concatenate(seen[1:])  # The first call only finds the output's shape.
    assert check.verdict == "pass"
    assert 0 <= points.min() <= points.max() <= 1
    assert len(points) == check.evidence["forwards"]


def test_columns_on_very_different_scales_each_get_their_own_step():
    scales = np.logspace(-4, 5, 12).astype(np.float32)
    _, x, y = linear()
    model = jrb.from_function(lambda w, x: affine(w, jnp.tanh(3 * x / scales)), linear_params())
    assert jrb.check_gradient(model, x * scales, y, key=KEY).verdict == "pass"


def test_a_consistent_gradient_of_another_loss_fails_unless_that_loss_is_named():
    def squared(logits, y):
        return ((logits - jax.nn.one_hot(y, 5)) ** 2).sum(1)

    gradient = jax.jit(jax.grad(lambda x, y: squared(MODEL(x), y).sum()))
    assert jrb.check_gradient(MODEL, X, Y, key=KEY, loss_gradient=gradient).verdict == "fail"
    named = jrb.check_gradient(MODEL, X, Y, key=KEY, loss_gradient=gradient, loss=squared)
    assert (named.verdict, named.evidence["loss"]) == ("pass", "squared")


def test_batch_statistics_are_row_coupling():
    model = behind(lambda x: (x - x.mean(0)) / (x.std(0) + 1))
    assert jrb.check_gradient(model, X, Y, key=KEY).cause == "row_coupling"


def test_a_keyed_model_passes_and_noise_without_a_key_is_inconclusive():
    _, x, y = linear()
    params, rng = linear_params(), np.random.default_rng(0)
    keyed = jrb.from_function(noisy_affine, params, stochastic=True)
    assert jrb.check_gradient(keyed, x, y, key=KEY).verdict == "pass"
    unkeyed = jrb.from_numpy(
        lambda x: affine(params, x) + rng.normal(size=(len(x), 2)), vjp=lambda x, c: c @ params[0].T
    )
    assert jrb.check_gradient(unkeyed, x, y, key=KEY).verdict == "inconclusive"


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision_is_never_called_a_fault(dtype):
    def narrow(w, x):
        return convnet([part.astype(dtype) for part in w], x.astype(dtype)).astype(jnp.float32)

    model = jrb.from_function(narrow, MODEL.weights)
    verdicts = {jrb.check_gradient(model, X, Y, key=jax.random.key(s)).verdict for s in range(10)}
    assert "fail" not in verdicts


def partly_detached(params, x):
    weights, detached, ignored = params
    x = jnp.where(ignored, 0, jnp.where(detached, jax.lax.stop_gradient(x), x))
    return convnet(weights, x.astype(weights[0].dtype)).astype(jnp.float32)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("share", [0.05, 0.2, 0.5])
def test_in_half_precision_zeroed_features_never_pass_and_ignored_ones_do(dtype, share):
    weights = [part.astype(dtype) for part in MODEL.weights]
    some = np.random.default_rng(0).random(X.shape[1:]) < share

    def passes(detached, ignored):
        model = jrb.from_function(partly_detached, (weights, detached, ignored))
        return [jrb.check_gradient(model, X, Y, key=key).passed for key in jax.random.split(KEY, 5)]

    none = np.zeros_like(some)
    assert not any(passes(detached=some, ignored=none))
    assert all(passes(detached=none, ignored=some))


def tf32(value):
    torch = peer("torch")
    bits = (value.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF
    return value + (bits.view(torch.float32) - value).detach()


@pytest.mark.slow
def test_a_deep_pytorch_network_with_tf32_convolutions_gets_its_number():
    torch = peer("torch")
    torch.manual_seed(0)
    kernels = [torch.randn(16, n, 3, 3) / (4.5 * n) ** 0.5 for n in (3, *[16] * 11)]
    head, x = torch.randn(1024, 10) / 32, torch.rand(16, 3, 8, 8)

    def network(x):
        for kernel in kernels:
            x = torch.conv2d(tf32(x), tf32(kernel), padding=1).relu()
        return x.flatten(1) @ head

    model, y = jrb.from_torch(network, compile=False), network(x).argmax(1)
    assert jrb.evaluate(model, jrb.Linf(0.001), x, y, key=KEY, preset="quick").robust_accuracy > 0


def on_host(model, fault):
    """The CNN in PyTorch, with its convolutions' operands rounded to TF32 as on a GPU."""
    torch = peer("torch")
    first, second, last = (torch.tensor(w) for w in model.weights)

    def convolve(x, kernel, **options):
        return torch.conv2d(tf32(x), tf32(kernel.permute(3, 2, 0, 1)), **options).relu()

    def network(x):
        x = torch.max_pool2d(convolve(x.permute(0, 3, 1, 2) - 0.5, first, padding=1), 2)
        x = convolve(torch.nn.functional.pad(x, (0, 1, 0, 1)), second, stride=2)
        return x.permute(0, 2, 3, 1).flatten(1) @ last

    def vjp(x, cotangent):
        x = torch.tensor(x, requires_grad=True)
        return fault(torch.autograd.grad(network(x), x, torch.tensor(cotangent))[0].numpy())

    return jrb.from_numpy(lambda x: network(torch.tensor(x)), vjp=vjp)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(np.positive, None), (np.negative, "sign"), (lambda g: g / len(g), "batch_mean")],
)
def test_a_host_model_with_tf32_convolutions_is_judged_rightly(fault, cause):
    model = on_host(MODEL, fault)
    for seed in range(5):
        check = jrb.check_gradient(model, X, Y, key=jax.random.key(seed), bounds=(0, 1))
        assert (check.passed, check.cause) == (cause is None, cause)


@pytest.mark.parametrize("bits", [TF32, BFLOAT16])
def test_rounded_matmuls_neither_fail_a_sound_gradient_nor_hide_a_fault(bits):
    model = rounded_cnn(bits)
    gradient = jax.jit(jax.grad(lambda x, y: jrb.cross_entropy(model(x), y).sum()))

    def verdicts(fault):
        options = {"loss_gradient": lambda x, y: fault(gradient(x, y))}
        keys = jax.random.split(KEY, 5)
        return {jrb.check_gradient(model, X, Y, key=key, **options).verdict for key in keys}

    assert verdicts(lambda g: g) == {"pass"}
    for fault in (jnp.negative, jnp.sign, lambda g: 1.5 * g, lambda g: g[..., ::-1]):
        assert verdicts(fault) == {"fail"}


def test_the_loss_of_a_given_gradient_may_be_written_in_numpy():
    model, x, y = linear()

    def wrongness(logits, y):
        return -np.asarray(logits)[np.arange(len(y)), y]

    options = {"loss": wrongness, "loss_gradient": lambda x, y: -model.weights[0].T[y]}
    assert jrb.check_gradient(model, x, y, key=KEY, **options).verdict == "pass"


def test_a_half_precision_program_can_be_measured_in_float32():
    model = behind(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32))
    as_it_is = jrb.check_gradient(model, X, Y, key=KEY)
    widened = gradient_verdict(measure(model))
    assert widened.passed
    assert "float32 copy" in widened.finding
    assert widened.evidence["noise"] < as_it_is.evidence["noise"] / 100


def test_bpda_differs_by_design_but_hides_no_other_fault():
    stage = jrb.bpda(jnp.round)
    declared = jrb.check_gradient(behind(stage), X, Y, key=KEY)
    assert declared.verdict == "pass"
    assert "differs by design" in declared.finding
    negated = behind(lambda x: stage(2 * jax.lax.stop_gradient(x) - x))
    assert jrb.check_gradient(negated, X, Y, key=KEY).cause == "sign"
    undeclared = behind(lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x))
    assert jrb.check_gradient(undeclared, X, Y, key=KEY).verdict == "fail"


def test_the_pure_comparison_runs_under_jit():
    model, x, y = linear()
    errors = jax.jit(jrb.gradient_errors)(model, x, y, key=KEY)
    assert errors.relative_error.shape == (32, 12)
    assert errors.relative_error.max() < 1e-2
    doubled = jax.grad(lambda x, y: 2 * jrb.cross_entropy(model(x), y).sum())
    wrong = jrb.gradient_errors(model, x, y, key=KEY, loss_gradient=doubled)
    np.testing.assert_allclose(wrong.claimed, 2 * wrong.measured, atol=1e-2)


def test_the_one_line_assertion_gives_the_cause():
    jrb.testing.assert_gradient(MODEL, X, Y)
    with pytest.raises(AssertionError, match=r"fail \(sign\)"):
        jrb.testing.assert_gradient(MODEL, X, Y, loss_gradient=lambda x, y: -true_gradient(x, y))


def measure(model, x=X, y=Y):
    """The evidence of the check as `measure` and `evaluate` make it."""

    def check(problem):
        return None, Gradient((jrb.cross_entropy,)).measure(problem, begin(problem), KEY)[1].each[0]

    return read_problem(model, jrb.Linf(0.1), x, y, key=KEY).apply(check)[1]


def one_of(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def leaky(params, x):
    """The right predictions, with `factor` times their gradient."""
    weights, factor = params
    return convnet(weights, jax.lax.stop_gradient(x) + factor * (x - jax.lax.stop_gradient(x)))


def test_the_measurement_maps_over_weights_with_no_callback():
    def measured(factor):
        return measure(jrb.from_function(leaky, (MODEL.weights, factor)))

    program = jax.jit(jax.vmap(measured)).lower(factors := jnp.array([1.0, -1.0, 0.0, 3.0]))
    assert "callback" not in program.as_text()
    evidence = program.compile()(factors)
    causes = [gradient_verdict(one_of(evidence, i)).cause for i in range(4)]
    assert causes == [None, "sign", "zero", "scale"]


def test_the_model_is_traced_once_for_each_size_of_batch_and_precision():
    shapes = []

    def counted(weights, x):
        shapes.append(len(x))
        return convnet(weights, x)

    jax.eval_shape(measure, jrb.from_function(counted, MODEL.weights))
    assert len(set(shapes)) <= 3
    assert max(map(shapes.count, shapes)) <= 2


def test_only_usable_rows_are_read():
    usable = np.isin(np.arange(len(X)), [3, 17, 30])
    x, compiled = np.where(usable[:, None, None, None], X, np.nan), jax.jit(measure)
    check = gradient_verdict(compiled(MODEL, x))
    assert (check.verdict, set(check.evidence["rows"])) == ("pass", {3, 17, 30})
    nothing = gradient_verdict(compiled(MODEL, x * np.nan))
    assert (nothing.verdict, nothing.withholds) == ("skipped", True)


def test_each_shard_can_measure_its_own_rows():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=P("rows"), check_vma=False)
    def each(x, y):
        return jax.tree.map(lambda leaf: leaf[None], measure(MODEL, x, y))

    evidence = jax.jit(each)(X, Y)
    assert all(gradient_verdict(one_of(evidence, shard)) for shard in range(2))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("entered", [False, True])
@pytest.mark.slow
def test_sharded_rows_give_the_same_answers(kind, entered):
    model, x, y = linear()
    whole = jrb.check_gradient(model, x, y, key=KEY)
    errors = jrb.gradient_errors(model, x, y, key=KEY)
    mesh = jax.make_mesh((2,), ("rows",), (kind,))
    x, y = jax.device_put((x, y), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh) if entered else contextlib.nullcontext():
        pure = gradient_verdict(jax.jit(measure)(model, x, y))
        checks = jrb.check_gradient(model, x, y, key=KEY), pure
        found = [
            compare(model, x, y, key=KEY)
            for compare in (jrb.gradient_errors, jax.jit(jrb.gradient_errors))
        ]
    for check in checks:
        assert (check.verdict, check.evidence["rows"]) == ("pass", whole.evidence["rows"])
    for sharded in found:
        np.testing.assert_allclose(sharded.measured, errors.measured, atol=1e-3)


def test_an_automatic_repair_is_not_called_declared():
    check = jrb.check_gradient(jrb.repair(behind(jnp.round), X), X, Y, key=KEY)
    assert "surrogate derivative" in check.finding
    assert "declared" not in check.finding
