"""The recipes for padded rows and segmentation, on small stand-ins that need no download."""

import numpy as np
import pytest

from tests.torch_models import torch

pytestmark = pytest.mark.integration


def assert_sound(report, x, free, predict, y):
    """Some rows flip and some do not, padding stays, and the module itself agrees."""
    points = torch.tensor(np.array(report.examples.x_adv))
    assert report.reportable
    assert report.checks["translation"].passed
    assert 0 < report.counts.n_flipped < report.counts.n_clean_correct
    assert ((points == x) | free).all()
    survives = report.examples.clean_correct & ~report.examples.success
    np.testing.assert_array_equal(predict(points).argmax(1) == y, survives)


def test_the_embeddings_of_padded_sentences():
    transformers = pytest.importorskip("transformers")
    from examples import text_embeddings

    torch.manual_seed(0)
    sizes = {"dim": 8, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 30}
    config = transformers.DistilBertConfig(initializer_range=0.5, **sizes)
    network = transformers.DistilBertForSequenceClassification(config).eval()
    ids, lengths = torch.randint(30, (16, 7)), torch.randint(3, 8, (16, 1))
    position, attended = torch.arange(7), (torch.arange(7) < lengths).long()
    is_word = (position > 0) & (position < lengths - 1)
    tokens = {"input_ids": ids, "attention_mask": attended, "special_tokens_mask": 1 * ~is_word}
    y = network(ids, attended).logits.argmax(1)

    def predict(x):
        return network(inputs_embeds=x, attention_mask=attended).logits

    report = text_embeddings.evaluate(network, tokens, y, 0.15, "quick")
    assert_sound(report, network.get_input_embeddings()(ids), is_word[..., None], predict, y)


def test_padded_utterances():
    from examples import padded_speech

    rng, labels = np.random.default_rng(0), np.arange(24) % 3
    series = [
        rng.normal(np.eye(3)[label, :, None], 1, (3, rng.integers(4, 10))) for label in labels
    ]
    x, lengths, y = data = padded_speech.padded(series, labels)
    network = padded_speech.trained(data, steps=30)
    report = padded_speech.evaluate(network, data, 0.3, "quick")
    assert_sound(report, x, padded_speech.spoken(x, lengths), lambda x: network(x, lengths), y)


def test_segmentation_is_no_weaker_than_pgd_or_segpgd():
    from examples import segmentation

    report, means = segmentation.main(["--scenes=8", "--training-steps=300", "--preset=quick"])
    assert report.metric.worst == pytest.approx(means["evaluate"], abs=1e-3)
    assert means["evaluate"] <= min(means["PGD"], means["SegPGD"]) < means["clean"]
