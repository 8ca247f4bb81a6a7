"""Attack the word embeddings of DistilBERT, fine-tuned on SST-2, on sentences of unequal length.

    python -m examples.text_embeddings [--eps 0.005] [--preset quick]

It needs `jaxrobust[hub]`, and downloads 268 MB. The sentences were written for this example by a
language model, and are model-labelled.
"""

import argparse
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

import jaxrobust as jrb

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEGATIVE, POSITIVE = 0, 1
SENTENCES = {
    "A wonderful film.": POSITIVE,
    "Slow at first, but worth the wait.": POSITIVE,
    "I would see it again.": POSITIVE,
    "Dull and far too long.": NEGATIVE,
    "The cast deserved a better script.": NEGATIVE,
    "Not for me.": NEGATIVE,
}


def evaluate(
    network: Any, tokens: Mapping[str, torch.Tensor], y: Any, eps: float, preset: str
) -> jrb.EvaluationReport:
    """Each word's embedding may move by `eps` in Linf. Padding, [CLS] and [SEP] may not."""
    x = network.get_input_embeddings()(tokens["input_ids"])
    is_word = tokens["special_tokens_mask"] == 0
    threat = jrb.Linf(eps, bounds=None, mask=jrb.PerRow(is_word[..., None]))
    context = {"attention_mask": tokens["attention_mask"]}
    model = jrb.from_torch(network)  # It gets x as inputs_embeds.
    return jrb.evaluate(model, threat, x, y, context=context, preset=preset, key=jax.random.key(0))


def main() -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eps", type=float, default=0.005)
    parser.add_argument("--preset", default="quick")
    options = parser.parse_args()

    network = AutoModelForSequenceClassification.from_pretrained(NAME)
    tokens = AutoTokenizer.from_pretrained(NAME)(
        list(SENTENCES), padding=True, return_special_tokens_mask=True, return_tensors="pt"
    )
    y = np.array(list(SENTENCES.values()))
    report = evaluate(network, tokens, y, options.eps, options.preset)
    print(report)
    for sentence, status in zip(SENTENCES, report.examples.status, strict=True):
        print(f"{jrb.Status(status).name:12} {sentence}")


if __name__ == "__main__":
    main()
