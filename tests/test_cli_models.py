"""Models that the command line loads with no Python: ONNX files, and timm and transformers."""

import numpy as np
import onnx
import pytest

import jaxrobust as jrb
from jaxrobust import arguments
from jaxrobust.cli import main
from tests.models import peer
from tests.onnx_models import IMAGES, build, runtime_scores

BYTES = np.uint8(255 * np.moveaxis(IMAGES, 1, -1))
X = np.moveaxis(BYTES, -1, 1) / np.float32(255)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    text = """(float[1, 3, 8, 8] x) => (float[1, 2] y) {
        features = Flatten(x)
        logits = Gemm<transB = 1>(features, w)
        y = Softmax(logits)
    }"""
    monkeypatch.chdir(tmp_path)
    onnx.save(proto := build(text, w=(2, 192)), "model.onnx")
    np.savez("images.npz", x=BYTES, y=runtime_scores(proto, X).argmax(1))
    np.savez("small.npz", x=X[..., :4], y=np.zeros(len(X), int))
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


@pytest.mark.integration
def test_an_onnx_file_is_evaluated_on_images_in_the_other_layout(command):
    model = "model.onnx --output probabilities"
    status, printed = command(
        f"evaluate {model} images.npz --divide 255 --eps 0.5 --preset quick --folder out"
    )
    assert status == 0
    assert "transposed x to (16, 3, 8, 8)" in printed
    report = jrb.load("out")
    flipped = runtime_scores(onnx.load("model.onnx"), report.examples.x_adv).argmax(1)
    assert (flipped != np.load("images.npz")["y"]).all()
    assert command(f"verify out {model}")[0] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check model.onnx small.npz", "takes rows of shape (3, 8, 8)"),
        ("evaluate model.onnx images.npz --divide 255 --eps 0.1", "Pass --output probabilities"),
        ("check absent.onnx small.npz", "absent.onnx cannot be read"),
        ("check models:net small.npz --output logits", "only for an .onnx file"),
        ("check weights/net.pt small.npz", "Name the model as"),
    ],
)
def test_bad_input(command, line, message):
    status, printed = command(line)
    assert status == 2
    assert message in printed


def test_a_name_that_the_hub_lacks(command, monkeypatch):
    def absent(name, file):
        raise FileNotFoundError(f"no {file} in {name}")

    monkeypatch.setattr(peer("huggingface_hub"), "hf_hub_download", absent)
    status, printed = command("check owner/net.a1_in1k small.npz")
    assert status == 2
    assert "no config.json in owner/net.a1_in1k" in printed


def save_transformers_model(folder, kind="ResNetForImageClassification", processor="ViT"):
    transformers = peer("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    (module := getattr(transformers, kind)(config).eval()).save_pretrained(folder)
    processor = getattr(transformers, f"{processor}ImageProcessor")(
        do_resize=False, do_center_crop=False, image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 0.6, 0.7]
    )
    processor.save_pretrained(folder)
    return module, processor


def test_a_transformers_model_gets_its_processors_normalisation(tmp_path):
    module, processor = save_transformers_model(tmp_path)
    expected = module(**processor(list(BYTES), return_tensors="pt")).logits.detach()
    model, shape = arguments.model(str(tmp_path))
    assert shape == (None, 3, None, None)
    np.testing.assert_allclose(model(X), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "ResNetModel"}, "no trained classification"),
        ({"processor": "MobileViT"}, "reorder"),
    ],
)
def test_a_transformers_model_that_would_give_a_false_number(tmp_path, options, message):
    save_transformers_model(tmp_path, **options)
    with pytest.raises(jrb.InputError, match=message):
        arguments.model(str(tmp_path))


def test_a_timm_model_gets_its_own_normalisation(tmp_path):
    # timm needs a torchvision that was built for the installed PyTorch, so CI does not insist.
    timm, torch = pytest.importorskip("timm"), peer("torch")
    settings = {"mean": (0.25,) * 3, "std": (0.125,) * 3}
    module = timm.create_model("test_resnet", pretrained_cfg_overlay=settings).eval()
    peer("timm.models._hub").save_for_hf(module, tmp_path, safe_serialization=True)
    expected = module(8 * (torch.tensor(X) - 0.25)).detach()
    np.testing.assert_allclose(arguments.model(str(tmp_path)).model(X), expected, atol=1e-5)
