"""Hugging Face models as they are loaded. `benchmarks.torch_families` has many more."""

import pytest

import jaxrobust as jrb
from tests.torch_models import assert_same, images, torch

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
        ("vit", {"image_size": 16, "patch_size": 8, "intermediate_size": 16, **SMALL}),
    ],
)
def test_a_hugging_face_classifier(name, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **options)
    module = transformers.AutoModelForImageClassification.from_config(config).eval()
    model = jrb.from_torch(module, compile=True)
    assert_same(lambda x: module(x).logits, images(2, (3, 16, 16)), model)
