"""Model families from timm, torchvision and transformers, translated and compared with PyTorch.

Weights are random, and so are the normalisations' gains, since many start at zero and would hide
their branch. An error is the largest difference over the largest entry. The last column is that of
PyTorch's own float32 gradient against its float64 one, which shows what rounding alone does: it
is large where a near tie decides a max-pool or a ReLU.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import timm
import torch
import torchvision
import transformers
from torch import nn

import jaxrobust as jrb
from benchmarks import common

Family = tuple[Callable[[], nn.Module], tuple[int, ...]]
ROWS, CLASSES = 2, 10
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
WAVE = {**SMALL, "conv_dim": [16] * 7}


def from_timm(name: str, side: int = 64, **options: Any) -> Family:
    return partial(timm.create_model, name, num_classes=CLASSES, **options), (3, side, side)


def from_torchvision(name: str, side: int = 64, **options: Any) -> Family:
    build = partial(torchvision.models.get_model, name, num_classes=CLASSES, **options)
    return build, (3, side, side)


def from_transformers(name: str, task: str, shape: tuple[int, ...], **options: Any) -> Family:
    def build() -> nn.Module:
        config = transformers.AutoConfig.for_model(name, num_labels=CLASSES, **options)
        return getattr(transformers, f"AutoModelFor{task}Classification").from_config(config)

    return build, shape


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.rnn = kind(8, 16, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(x)[0][:, -1])


IMAGE = 3, 64, 64
FAMILIES: dict[str, Family] = {
    "timm ResNet": from_timm("resnet10t"),
    "timm ConvNeXt V2": from_timm("convnextv2_atto", depths=(1, 1, 1, 1)),
    "timm EfficientNet": from_timm("test_efficientnet"),
    "timm MobileNetV3": from_timm("tf_mobilenetv3_small_075"),
    "timm NFNet": from_timm("test_nfnet"),
    "timm RegNet": from_timm("regnety_002"),
    "timm ResNeSt": from_timm("resnest14d"),
    "timm ViT": from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "timm Swin": from_timm("swin_tiny_patch4_window7_224", img_size=64, depths=(2, 2, 1, 1)),
    "timm XCiT": from_timm("xcit_nano_12_p16_224", depth=2),
    "timm EVA-02": from_timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "timm MobileViT": from_timm("mobilevit_xxs"),
    "timm MLP-Mixer": from_timm("mixer_s16_224", 32, img_size=32),
    "timm gMLP": from_timm("gmlp_ti16_224", 32, img_size=32),
    "timm PoolFormer": from_timm("poolformer_s12"),
    "timm EdgeNeXt": from_timm("edgenext_xx_small", 32, depths=(1, 2, 2, 2)),
    "timm MambaOut": from_timm("mambaout_femto", 32, depths=(1, 1, 1, 1)),
    "timm LeViT": from_timm("levit_128s", img_size=64, depth=(1, 1, 1)),
    "timm Sequencer (LSTM)": from_timm("sequencer2d_s", 28, layers=(1, 1, 1, 1)),
    "torchvision AlexNet": from_torchvision("alexnet"),
    "torchvision VGG": from_torchvision("vgg11_bn", 32),
    "torchvision SqueezeNet": from_torchvision("squeezenet1_1"),
    "torchvision GoogLeNet": from_torchvision(
        "googlenet", init_weights=False, transform_input=True
    ),
    "torchvision ShuffleNet V2": from_torchvision("shufflenet_v2_x0_5"),
    "torchvision DenseNet": (partial(torchvision.models.DenseNet, 8, (2, 2, 2)), IMAGE),
    "torchvision Swin V2": from_torchvision("swin_v2_t"),
    "transformers ResNet": from_transformers("resnet", "Image", IMAGE, depths=[1] * 4),
    "transformers BEiT": from_transformers("beit", "Image", IMAGE, image_size=64, **SMALL),
    "transformers DINOv2": from_transformers("dinov2", "Image", (3, 56, 56), **SMALL),
    "transformers SegFormer": from_transformers("segformer", "Image", IMAGE, depths=[1] * 4),
    "transformers CvT": from_transformers("cvt", "Image", (3, 32, 32), depth=[1, 2, 3]),
    "transformers SEW": from_transformers("sew", "Audio", (4000,), conv_dim=[16] * 13, **SMALL),
    "transformers wav2vec 2.0": from_transformers("wav2vec2", "Audio", (4000,), **WAVE),
    "transformers WavLM": from_transformers("wavlm", "Audio", (4000,), **WAVE),
    "transformers AST": from_transformers(
        "audio-spectrogram-transformer", "Audio", (64, 32), max_length=64, num_mel_bins=32, **SMALL
    ),
    "transformers Whisper": from_transformers(
        "whisper", "Audio", (80, 64), max_source_positions=32, encoder_layers=2
    ),
    "torch.nn LSTM": (partial(Recurrent, nn.LSTM), (12, 8)),
    "torch.nn GRU": (partial(Recurrent, nn.GRU), (12, 8)),
}


def randomised(build: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    module = build().eval()
    for weight in module.parameters():
        if weight.min() == weight.max():
            nn.init.uniform_(weight, *((0.5, 1.0) if weight.max() else (0.05, 0.2)))
    return module


def in_torch(module: nn.Module, x: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    outputs = module(point := x.clone().requires_grad_())
    logits = getattr(outputs, "logits", outputs)
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), point)
    return logits.detach().numpy(), gradient.numpy()


@jax.jit
def in_jax(model: jrb.Model, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, pullback = jax.vjp(model, x)
    return logits, pullback(jax.numpy.zeros_like(logits).at[:, 0].set(1))[0]


def error(found: Any, expected: np.ndarray) -> str:
    return f"{np.abs(found - expected).max() / np.abs(expected).max():.0e}"


def compare(name: str, family: Family) -> None:
    module, x = randomised(family[0]), torch.rand(ROWS, *family[1])
    expected, model = in_torch(module, x), jrb.from_torch(module)
    with jax.default_matmul_precision("highest"):
        found = in_jax(model, x.numpy())
    precise = in_torch(copy.deepcopy(module).double(), x.double())[1]
    errors = *map(error, found, expected), error(expected[1], precise)
    common.print_row([name, model.note if "host" in model.note else "yes", *errors])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the families' names")
    wanted = parser.parse_args().only
    common.print_header("Family", "Translated", "Outputs", "Gradients", "Rounding")
    for name, family in FAMILIES.items():
        if any(part in name for part in wanted):
            compare(name, family)
            jax.clear_caches()


if __name__ == "__main__":
    main()
