"""Each adapter hands a row's context to what it wraps, in the form that it expects."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.translation import checked_translation
from tests.models import KEY
from tests.torch_models import torch

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 4, 2)).astype(np.float32)
LENGTHS = np.array([4, 2, 3, 2, 4, 3])
MASK = np.arange(4) < LENGTHS[:, None]
SHIFT = RNG.normal(size=(6, 2)).astype(np.float32)
POOLED = (X * MASK[..., None]).sum(1)
both_ways = pytest.mark.parametrize("compile", [True, False])


def assert_pools(model, context, expected=POOLED, key=None):
    """Its outputs and gradients are a masked sum's, in a batch and with each row on its own."""

    def total(x, context):
        outputs = model(x, key, context=context)
        return outputs.sum(), outputs

    gradient = jax.grad(total, has_aux=True)
    alone = jax.tree.map(lambda leaf: leaf[:, None], (X, context))
    for slopes, outputs in (jax.jit(gradient)(X, context), jax.vmap(gradient)(*alone)):
        np.testing.assert_allclose(outputs.reshape(expected.shape), expected, atol=1e-5)
        np.testing.assert_allclose(slopes.reshape(X.shape), np.ones_like(X) * MASK[..., None])


class Pool(torch.nn.Module):
    def forward(self, x, mask, shift=0):
        assert mask.dtype == torch.bool
        return x.masked_fill(~mask[..., None], 0).sum(1) + shift


@both_ways
@pytest.mark.parametrize(
    ("context", "expected"),
    [
        (MASK, POOLED),
        ((MASK, SHIFT), POOLED + SHIFT),
        ({"shift": SHIFT, "mask": MASK}, POOLED + SHIFT),
    ],
    ids=["array", "tuple", "dict"],
)
def test_a_module_gets_each_form_of_context(compile, context, expected):
    assert_pools(jrb.from_torch(Pool(), compile=compile), context, expected)


@both_ways
def test_integers_reach_a_module_in_64_bits(compile):
    def pool(x, lengths):
        past = torch.nn.functional.one_hot(lengths, 5).cumsum(1)[:, :4]  # It refuses int32.
        return (x * (1 - past[..., None])).sum(1)

    assert_pools(jrb.from_torch(pool, compile=compile), LENGTHS)


@both_ways
def test_a_stochastic_module_tells_its_context_from_its_key(compile):
    noisy = lambda x, mask: Pool()(x, mask) + 1e-7 * torch.rand(len(x), 1)  # noqa: E731
    assert_pools(jrb.from_torch(noisy, stochastic=True, compile=compile), MASK, key=KEY)


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.GRU(2, 3, batch_first=True)

    def forward(self, x, lengths):
        pack = torch.nn.utils.rnn.pack_padded_sequence
        return self.rnn(pack(x, lengths - 1, batch_first=True, enforce_sorted=False))[1][0]


def test_a_module_that_reads_its_lengths_is_tried_on_real_ones_and_called_on_the_host():
    module = Packed()
    model, (check,), *_ = checked_translation(jrb.from_torch(module), X, KEY, LENGTHS)
    assert model.on_host
    assert "runs as it is" in check.finding
    expected = module(torch.tensor(X), torch.tensor(LENGTHS)).detach()
    outputs = jax.jit(lambda x, lengths: model(x, context=lengths))(X, LENGTHS)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)


def test_a_step_whose_shape_depends_on_the_context_is_not_given_a_fixed_one():
    class Trim(torch.nn.Module):
        def forward(self, x, lengths):
            return x[:, : int(lengths.max())]

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.trim, self.head = Trim(), torch.nn.Linear(2, 2)

        def forward(self, x, lengths):
            return self.head(self.trim(x, lengths).sum(1))

    net = Net()
    expected = net(torch.tensor(X), torch.tensor(LENGTHS)).detach()
    np.testing.assert_allclose(jrb.from_torch(net)(X, context=LENGTHS), expected, atol=1e-6)


def test_the_translation_is_compared_on_each_rows_own_context():
    model, (check,), *_ = checked_translation(jrb.from_torch(Pool()), X, KEY, {"mask": MASK})
    assert check.passed
    assert model.context is None


@both_ways
@pytest.mark.parametrize("context", [None, {"attention": MASK}, (MASK, SHIFT, SHIFT)])
def test_a_context_that_does_not_fit_the_module_is_named(compile, context):
    with pytest.raises(jrb.InputError, match=r"takes \(x, mask, shift\).*context="):
        jrb.from_torch(Pool(), compile=compile)(X, context=context)


@pytest.mark.parametrize("stochastic", [False, True])
def test_numpy_functions_get_the_context_last(stochastic):
    def predict(x, context):
        assert isinstance(context["mask"], np.ndarray)
        return (x * context["mask"][..., None]).sum(1)

    def vjp(x, cotangent, context):
        return cotangent[:, None] * context["mask"][..., None]

    model = jrb.from_numpy(predict, vjp=vjp, stochastic=stochastic)
    assert_pools(model, {"mask": MASK}, key=KEY)


def _pool(self, x, mask, key=None):
    return (x * mask[..., None]).sum(-2)


def _wrapped(framework, **options):
    if framework == "equinox":
        return jrb.from_equinox(type("Pool", (eqx.Module,), {"__call__": _pool})(), **options)
    module = pytest.importorskip(f"flax.{framework}").Module
    pool = type("Pool", (module,), {"__call__": _pool})()
    return (
        jrb.from_nnx(pool, **options) if framework == "nnx" else jrb.from_linen(pool, {}, **options)
    )


@pytest.mark.parametrize("framework", ["nnx", "linen", "equinox"])
def test_jax_modules_get_the_context(framework):
    assert_pools(_wrapped(framework), {"mask": MASK})
    assert_pools(_wrapped(framework, stochastic=True), MASK, key=KEY)
    with pytest.raises(jrb.InputError, match="context do not fit"):
        _wrapped(framework)(X, context={"attention": MASK})


def _graph(batch):
    return pytest.importorskip("onnx.parser").parse_model(f"""
        <ir_version: 8, opset_import: ["": 11]>
        pool (int64[{batch}, 4] mask, float[{batch}, 4, 2] x) => (float[{batch}, 2] y) {{
            weights = Cast<to = 1>(mask)
            column = Unsqueeze<axes = [2]>(weights)
            kept = Mul(x, column)
            y = ReduceSum<axes = [1], keepdims = 0>(kept)
        }}""")


@pytest.mark.parametrize("batch", ["N", 4])
def test_an_onnx_graph_takes_its_other_inputs_by_name(batch):
    assert_pools(jrb.from_onnx(_graph(batch)), {"mask": MASK})


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (None, r"inputs \['mask', 'x'\].*context="),
        ({"masks": MASK}, r"context gives \['masks'\]"),
        ({"mask": MASK[:, :3]}, r"context\['mask'\] has shape \(3,\)"),
        (MASK, "'mask' holds int64"),
    ],
)
def test_a_context_that_does_not_fit_the_graph_is_named(context, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.from_onnx(_graph("N"))(jnp.asarray(X), context=context)


def _distilbert():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"dim": 8, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 10}
    config = transformers.DistilBertConfig(initializer_range=0.5, **sizes)
    return transformers.DistilBertForSequenceClassification(config).eval()


@pytest.mark.slow
@both_ways
def test_a_model_of_tokens_gets_x_as_its_embeddings(compile):
    net, ids = _distilbert(), torch.tensor(RNG.integers(10, size=MASK.shape))
    x, context = net.get_input_embeddings()(ids).detach().numpy(), {"attention_mask": 1 * MASK}
    model = jrb.from_torch(net, compile=compile)
    expected = net(ids, torch.tensor(1 * MASK)).logits.detach()
    np.testing.assert_allclose(model(x, context=context), expected, atol=1e-4)
    slopes = jax.grad(lambda x: model(x, context=context)[:, 0].sum())(x)
    np.testing.assert_array_equal(abs(slopes).sum(-1) > 0, MASK)
    with pytest.raises(jrb.InputError, match="x must be their embeddings"):
        model(ids.numpy(), context=context)
