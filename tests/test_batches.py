"""What a batch may be, and what is said of one that cannot be read."""

import functools

import numpy as np
import pytest

import jaxrobust as jrb
from jaxrobust.host.batches import read_data
from tests.models import peer

X = np.random.default_rng(0).random((7, 4, 2), np.float32)
Y, LENGTHS = np.arange(7) % 2, np.arange(7) % 4 + 1
MASK = np.arange(4) < LENGTHS[:, None]
PARTS = slice(3), slice(3, 7)


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize(
    ("batch", "y", "context"),
    [
        (lambda r: (X[r], Y[r]), Y, None),
        (lambda r: (X[r], Y[r], MASK[r]), Y, MASK),
        (lambda r: [X[r], Y[r], MASK[r], LENGTHS[r]], Y, (MASK, LENGTHS)),
        (lambda r: (X[r], None, {"mask": MASK[r]}), None, {"mask": MASK}),
        (lambda r: {"x": X[r], "y": Y[r]}, Y, None),
        (lambda r: {"m": MASK[r], "labels": list(Y[r]), "inputs_embeds": X[r]}, Y, {"m": MASK}),
        (lambda r: ({"input_values": X[r], "m": MASK[r]}, Y[r]), Y, {"m": MASK}),
        (lambda r: (X[r], {"a": Y[r], "b": MASK[r]}), {"a": Y, "b": MASK}, None),
    ],
)
def test_the_forms_of_a_batch(container, batch, y, context):
    data = read_data(container(map(batch, PARTS)), None, None, needs_labels=False)
    np.testing.assert_equal(tuple(data), (X, y, context))


def test_one_mapping_is_one_batch():
    data = read_data({"pixel_values": X, "mask": MASK}, Y, None)
    np.testing.assert_equal(tuple(data), (X, Y, {"mask": MASK}))


def test_the_context_goes_to_disk_too_and_survives_a_reused_buffer():
    def batches():
        buffer = np.zeros(1, int)
        for row in range(7):
            buffer[0] = LENGTHS[row]
            yield X[row : row + 1], Y[row : row + 1], buffer

    data = read_data(batches(), None, None)
    assert isinstance(data.x, np.memmap)
    assert isinstance(data.context, np.memmap)
    np.testing.assert_array_equal(data.context, LENGTHS)


def test_a_data_loader_of_dicts():
    torch = peer("torch")
    rows = [{"x": x, "label": y, "mask": mask} for x, y, mask in zip(X, Y, MASK, strict=True)]
    data = read_data(torch.utils.data.DataLoader(rows, batch_size=3), None, None)
    np.testing.assert_equal(tuple(data), (X, Y, {"mask": MASK}))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([(X, Y, MASK), (X[:, :3], Y, MASK[:, :3])], r"x hold rows of different shapes.*PerRow"),
        ([(X, Y, MASK), (X, Y, MASK[:, :3])], "context hold rows of different shapes"),
        ([(X[:3], Y[:3], MASK[:4]), (X[3:], Y[3:], MASK[4:])], "3 rows of x, and 4 of context"),
        ([(X[:3], Y[:4]), (X[3:], Y[4:])], "3 rows of x, and 4 of y"),
        ([(X, Y, MASK), (X, Y)], "same entries"),
        ([{"image": X, "labels": Y}], "exactly one of the keys"),
        ([{"x": X, "pixel_values": X, "labels": Y}], "exactly one of the keys"),
        ([{"x": X, "y": Y, "labels": Y}], "at most one"),
        ([{"input_ids": MASK, "labels": Y}], "embed them"),
        ([{"x": X, "y": Y, "text": ["a"] * 7}], r"context\['text'\] must hold numbers"),
        ([{"x": X, "target": Y}], "y is missing"),
        ([({"x": X, "y": Y}, Y)], "Give each once"),
        (iter([(X[0], Y[0])]), "single rows"),
    ],
)
def test_what_is_ambiguous_or_ragged_is_refused(batches, message):
    with pytest.raises(jrb.InputError, match=message):
        read_data(batches, None, None)


def test_a_context_is_given_once():
    with pytest.raises(jrb.InputError, match="leave context out"):
        read_data([(X, Y, MASK)], None, MASK)


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("context", {"context": LENGTHS}),
        ("PerRow", {"threat": [jrb.L2(1), jrb.Linf(jrb.PerRow(LENGTHS))]}),
        ("targets", {"goal": jrb.Targeted(1 - Y)}),
    ],
)
def test_a_loader_that_shuffles_is_refused_beside_what_goes_by_position(name, beside):
    loader = functools.partial(peer("torch").utils.data.DataLoader, list(zip(X, Y, strict=True)), 3)
    with pytest.raises(jrb.InputError, match=f"shuffles.*{name}"):
        read_data(loader(shuffle=True), None, **beside)
    np.testing.assert_array_equal(read_data(loader(), None, **beside).x, X)
    assert len(read_data(loader(shuffle=True), None, None, jrb.L2(1), jrb.Targeted(1)).x) == len(X)
