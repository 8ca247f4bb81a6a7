"""The differentiable JPEG is the real one, and each library's codec is known by what it does."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxrobust as jrb
from jaxrobust.transforms.repairs.repair import Plan, with_edges
from tests.models import KEY, peer

Image = peer("PIL.Image")

NOISE = np.random.default_rng(0).normal(size=(4, 32, 32, 3))
X = np.clip(0.5 + ndimage.gaussian_filter(NOISE, (0, 1.5, 1.5, 0.7)) * 2 + NOISE / 40, 0, 1)
X = np.float32(np.round(255 * X) / 255)
THREAT = jrb.Linf(4 / 255)


def to_bytes(x):
    return np.round(255 * np.asarray(x)).astype(np.uint8)


def pillow(x, quality, **options):
    def one(image):
        Image.fromarray(image.squeeze()).save(
            file := io.BytesIO(), "JPEG", quality=quality, **options
        )
        return np.asarray(Image.open(file)).reshape(image.shape)

    return np.float32([one(image) for image in to_bytes(x)]) / 255


def opencv(x, quality):
    cv2 = peer("cv2")
    files = [
        cv2.imencode(".jpg", each, [cv2.IMWRITE_JPEG_QUALITY, quality])[1] for each in to_bytes(x)
    ]
    return np.float32([cv2.imdecode(file, cv2.IMREAD_COLOR) for file in files]) / 255


def on_host(stage):
    def apply(x):
        return jax.pure_callback(stage, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    return apply


def codec_of(model, x=X):
    return with_edges(Plan(), model, x, THREAT, KEY).head


def behind(stage):
    return jrb.from_function(lambda x: jnp.tanh(stage(x).reshape(len(x), -1)[:, :5]))


@pytest.mark.parametrize(
    ("x", "quality", "subsampling"),
    [
        (X, 10, "4:2:0"),
        (X, 75, "4:2:2"),
        (X, 90, "4:4:4"),
        (X[:, :27, :21], 30, "4:2:0"),
        (X[..., :1], 50, "4:2:0"),
    ],
)
def test_its_outputs_are_pillows(x, quality, subsampling):
    theirs = pillow(x, quality, subsampling=subsampling)
    ours = jax.jit(functools.partial(jrb.differentiable_jpeg, subsampling=subsampling))(x, quality)
    assert np.mean((ours - theirs) ** 2) < 0.05 * np.mean((x - theirs) ** 2)


def test_channels_may_come_first():
    first = jrb.differentiable_jpeg(X.transpose(0, 3, 1, 2), 20, channel_axis=1)
    np.testing.assert_array_equal(first.transpose(0, 2, 3, 1), jrb.differentiable_jpeg(X, 20))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X.transpose(0, 3, 1, 2), {}, "channel_axis=-3"),
        (255 * X, {}, "Divide"),
        (X, {"quality": 0}, "quality"),
        (X, {"subsampling": 2}, "subsampling"),
    ],
)
def test_bad_arguments_are_named(x, options, message):
    with pytest.raises(jrb.InputError, match=message):
        jrb.differentiable_jpeg(x, **options)


def test_as_a_surrogate_it_does_far_more_harm_than_the_identity():
    weights = np.float32(ndimage.gaussian_filter(NOISE[0], (1, 1, 0))).ravel()
    real = on_host(functools.partial(pillow, quality=10))

    def rise(surrogate):
        stage = jrb.bpda(real, surrogate)
        model = jrb.from_function(
            lambda x: stage(x).reshape(len(x), -1) @ weights, output="binary_logit"
        )
        attack = jrb.PGD(20, loss=jrb.margin, smoothing=0.1)
        found = jrb.run(attack, model, THREAT, X, np.zeros(4, int), key=KEY, until="budget")
        return np.mean(found.margin - found.clean_margin)

    assert rise(functools.partial(jrb.differentiable_jpeg, quality=10)) > 2 * rise(None) > 0


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (functools.partial(pillow, quality=10), (10, "4:2:0", False)),
        (functools.partial(pillow, quality=88, subsampling="4:4:4"), (88, "4:4:4", False)),
        (functools.partial(opencv, quality=30), (30, "4:2:0", True)),
        (lambda x: (pillow(x, 75) - np.float32([0.5, 0.4, 0.3])) * 4, (75, "4:2:0", False)),
    ],
    ids=["Pillow", "without subsampling", "OpenCV", "then normalised"],
)
def test_a_callback_that_is_jpeg_is_known_with_its_settings(stage, expected):
    codec = codec_of(behind(on_host(stage)))
    assert (codec.quality, codec.subsampling, codec.is_bgr) == expected


def test_so_is_one_of_bytes_within_the_users_own_bpda():
    compress = on_host(lambda x: to_bytes(pillow(x / 255, 40)))
    stage = jrb.bpda(lambda x: compress(jnp.round(255 * x).astype(jnp.uint8)) / 255)
    assert codec_of(behind(stage)).quality == 40


@pytest.mark.parametrize("library", ["Pillow", "torchvision"])
def test_so_is_a_pytorch_layer(library):
    torch = peer("torch")
    v2 = pytest.importorskip("torchvision.transforms.v2") if library == "torchvision" else None

    class Jpeg(torch.nn.Module):
        def forward(self, x):
            if v2:
                return v2.JPEG((10, 10))((255 * x).round().to(torch.uint8)) / 255
            images = x.detach().permute(0, 2, 3, 1).numpy()
            return torch.from_numpy(pillow(images, 10)).permute(0, 3, 1, 2)

    net = torch.nn.Sequential(Jpeg(), torch.nn.Flatten(), torch.nn.Linear(X[0].size, 3)).eval()
    assert codec_of(jrb.from_torch(net), X.transpose(0, 3, 1, 2)).quality == 10


@pytest.mark.integration
def test_evaluate_uses_it_unasked_and_does_as_well_as_with_a_hint():
    rng = np.random.default_rng(1)
    x = X[rng.integers(len(X), size=24)]
    x = np.stack([np.roll(image, rng.integers(32, size=2), (0, 1))[:16, :16] for image in x])
    weights = np.float32(ndimage.gaussian_filter(NOISE[0, :16, :16], (1, 1, 0))).ravel()
    real = on_host(functools.partial(pillow, quality=10))
    threat = jrb.Linf(1 / 255)

    def model(stage):
        return jrb.from_function(
            lambda x: (stage(x) - 0.5).reshape(len(x), -1) @ weights, output="binary_logit"
        )

    y = np.asarray(model(real)(x)).argmax(1)

    def survivors(surrogate):
        attack = jrb.PGD(60, loss=jrb.margin, smoothing=0.1)
        return np.sum(
            ~jrb.run(attack, model(jrb.bpda(real, surrogate)), threat, x, y, key=KEY).success
        )

    report = jrb.evaluate(model(real), threat, x, y, key=KEY, preset="quick")
    hinted = survivors(functools.partial(jrb.differentiable_jpeg, quality=10, reach=1 / 255))
    assert report.reportable, report
    assert "JPEG at quality 10" in report.adaptations[0].action
    assert 0 < report.counts.n_survivors <= hinted < survivors(None) - 2


@pytest.mark.parametrize(
    "stage",
    [
        lambda x: ndimage.gaussian_filter(x, (0, 1, 1, 0)),
        lambda x: np.round(8 * x) / 8,
        lambda x: np.asarray(x) / 2,
    ],
    ids=["blur", "bit depth", "a line"],
)
def test_another_stage_is_not_taken_for_jpeg(stage):
    assert codec_of(behind(on_host(stage))) is None
