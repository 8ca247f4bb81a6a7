"""The host adapters, against the real packages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrobust as jrb
from tests.models import KEY, affine, linear, linear_params, peer

X = np.random.default_rng(0).random((8, 3, 8, 8), np.float32)


@pytest.fixture
def torch_case():
    torch = peer("torch")
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(216, 4)).eval()
    return torch, net, net(torch.tensor(X)).argmax(1)


def art_classifier(torch, net, reduction, **options):
    classification = peer("art.estimators.classification")
    loss = torch.nn.CrossEntropyLoss(reduction=reduction)
    return classification.PyTorchClassifier(net, loss, X.shape[1:], 4, device_type="cpu", **options)


def assert_usable(model, y):
    assert jrb.check_gradient(model, X, y, key=KEY).verdict == "pass"
    result = jrb.run(jrb.PGD(5, loss="margin"), model, jrb.Linf(0.1), X, y, key=KEY)
    assert result.success.all()


@pytest.mark.slow
def test_a_torch_module_is_evaluated_for_inference_and_left_as_it_was(torch_case):
    torch, net, y = torch_case
    model = jrb.from_torch(net.train())
    report = jrb.evaluate(model, jrb.Linf(0.1), torch.tensor(X), y, key=KEY)
    assert (report.counts.n_clean_correct, report.robust_accuracy) == (8, 0)
    assert all(layer.training for layer in net.modules())
    assert all(weight.grad is None for weight in net.parameters())


def test_a_detached_torch_step_is_named(torch_case):
    _, net, y = torch_case
    assert (
        jrb.check_gradient(jrb.from_torch(lambda x: net(x.detach())), X, y, key=KEY).cause == "zero"
    )


def test_arts_default_loss_is_a_mean_over_the_batch(torch_case):
    torch, net, y = torch_case
    mean, total = (art_classifier(torch, net, reduction) for reduction in ("mean", "sum"))
    labels = np.eye(4)[y]
    np.testing.assert_allclose(
        8 * mean.loss_gradient(X, labels), total.loss_gradient(X, labels), atol=1e-6
    )
    check = jrb.check_gradient(jrb.from_art(mean), X, y, key=KEY)
    assert check.cause == "batch_mean"
    assert 'reduction="sum"' in check.next_step


def test_art_with_its_preprocessing(torch_case):
    torch, net, _ = torch_case
    classifier = art_classifier(torch, net, "sum", preprocessing=(0.5, 0.25))
    assert_usable(jrb.from_art(classifier), classifier.predict(X).argmax(1))


def test_foolbox_with_its_preprocessing(torch_case):
    torch, net, _ = torch_case
    steps = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "axis": -3, "flip_axis": -3}
    wrapped = peer("foolbox").PyTorchModel(net, (0, 1), device="cpu", preprocessing=steps)
    model = jrb.from_foolbox(wrapped)
    assert_usable(model, wrapped(torch.tensor(X)).argmax(1))
    jrb.testing.assert_fidelity(model, lambda x: wrapped(torch.tensor(x)), X)


@pytest.mark.parametrize("output", ["logits", "probabilities"])
def test_other_losses_are_built_from_a_cross_entropy_gradient(output):
    native, x, y = linear(5)
    w, b = linear_params(5)

    def softmax(x):
        scores = np.exp(affine((w, b), x))
        return scores / scores.sum(1, keepdims=True)

    predict = softmax if output == "probabilities" else lambda x: affine((w, b), x)
    model = jrb.from_numpy(
        predict, loss_gradient=lambda x, y: (softmax(x) - np.eye(5)[y]) @ w.T, output=output
    )
    for loss in (jrb.dlr, jrb.log_odds):
        found, expected = (
            jax.jit(jax.vmap(jax.grad(lambda x, m=m, loss=loss: loss(m(x), y).sum())))(
                jnp.stack([x, 1 - x])
            )
            for m in (model, native)
        )
        np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())


def test_a_model_without_a_gradient_says_so():
    _, x, y = linear()
    model = jrb.from_numpy(lambda x: affine(linear_params(), x))
    with pytest.raises(jrb.InputError, match="no gradient"):
        jrb.run(jrb.PGD(), model, jrb.Linf(0.1), x, y, key=KEY)
    with pytest.raises(jrb.InputError, match="no gradient"):
        jrb.evaluate(model, jrb.Linf(0.1), x, y, key=KEY)


def test_a_host_gradient_of_the_wrong_shape_is_named():
    _, x, y = linear()
    model = jrb.from_numpy(lambda x: affine(linear_params(), x), vjp=lambda x, cotangent: x.T)
    assert jrb.check_gradient(model, x, y, key=KEY).cause == "shape"
