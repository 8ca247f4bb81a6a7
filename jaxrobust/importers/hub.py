"""Pretrained image classifiers of timm and transformers, by name, with their normalisation.

No code that a repository holds is run.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.errors import InputError

_NO_HEAD = "{} has no trained classification head. Name a model that was trained to classify."


class Pretrained(NamedTuple):
    """A PyTorch module that takes `(x - mean) / std`, for channels-first images in [0, 1]."""

    module: Any
    mean: np.ndarray
    std: np.ndarray


def load_pretrained(name: str) -> Pretrained:
    """Load `owner/name` from the Hugging Face Hub, or a folder with the same files."""
    try:
        load = _from_timm if "pretrained_cfg" in _config(name) else _from_transformers
        return load(name)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{name} needs a package of jaxrobust[hub]: {error}") from error
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{name} cannot be loaded as an image classifier: {error}") from error


def _config(name: str) -> dict[str, Any]:
    path = Path(name, "config.json")
    if not Path(name).is_dir():
        import huggingface_hub

        path = Path(huggingface_hub.hf_hub_download(name, path.name))
    return json.loads(path.read_bytes())


def _from_timm(name: str) -> Pretrained:
    import timm

    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    module = timm.create_model(f"{source}:{name}", pretrained=True)
    if not module.num_classes:
        raise InputError(_NO_HEAD.format(name))
    settings = timm.data.resolve_model_data_config(module)
    return Pretrained(module.eval(), np.array(settings["mean"]), np.array(settings["std"]))


def _from_transformers(name: str) -> Pretrained:
    import transformers

    module, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    if loading["missing_keys"]:  # They would be random, and so would the evaluation.
        raise InputError(f"{_NO_HEAD.format(name)} It lacks {sorted(loading['missing_keys'])}.")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return Pretrained(module.eval(), *_normalisation(processor, name))


def _normalisation(processor: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Measured on plain colours, since processors spell their scaling in many ways."""
    from PIL import Image

    colours = [(0, 0, 0), (255, 255, 255), (204, 102, 51)]
    images = [Image.new("RGB", (64, 64), colour) for colour in colours]
    pixels = np.asarray(processor(images, return_tensors="pt")["pixel_values"], np.float64)
    black, white, brown = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]
    mean, std = -black / (white - black), 1 / (white - black)
    if brown.shape != (3,) or not np.allclose(255 * (brown * std + mean), colours[2], atol=0.1):
        raise InputError(
            f"The image processor of {name} does more to a pixel than scale and shift it, such as "
            "reorder the channels. Do that in a module of your own, and give it to jrb.from_torch."
        )
    return mean, std
