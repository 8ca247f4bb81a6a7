"""What a batch may be, and what is said of one that cannot be read."""

import numpy as np
import pandas as pd
import pytest

import jaxrobust as jrb
from jaxrobust.host.batches import read_data
from tests.models import KEY, peer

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
        (iter([(X, Y, 3)]), "single rows"),
        ([(X[0], 0), (X[1, :3], 1)], "x hold rows of different shapes"),
    ],
)
def test_what_is_ambiguous_or_ragged_is_refused(batches, message):
    with pytest.raises(jrb.InputError, match=message):
        read_data(batches, None, None)


def test_a_context_is_given_once():
    with pytest.raises(jrb.InputError, match="leave context out"):
        read_data([(X, Y, MASK)], None, MASK)


def loader(**options):
    data = peer("torch").utils.data
    return data.DataLoader(list(zip(X, Y, strict=True)), **options)


def stream(rows):
    class Stream(peer("torch").utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows)

    return Stream()


def shuffling_batch_sampler():
    data = peer("torch").utils.data
    return loader(batch_sampler=data.BatchSampler(data.RandomSampler(X), 3, drop_last=False))


def longest_first(rows):
    return peer("torch").utils.data.default_collate(rows[::-1])


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("context", {"context": LENGTHS}),
        ("PerRow", {"threat": [jrb.L2(1), jrb.Linf(jrb.PerRow(LENGTHS))]}),
        ("targets", {"goal": jrb.Targeted(1 - Y)}),
        ("row_ids", {"row_ids": np.arange(7)}),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: loader(batch_size=3, shuffle=True),
        shuffling_batch_sampler,
        lambda: loader(sampler=[6, 5, 4, 3, 2, 1, 0]),
        lambda: loader(batch_size=3, collate_fn=longest_first),
        lambda: loader(batch_size=3, in_order=False),
        lambda: iter(loader(batch_size=3, shuffle=True)),
        lambda: (batch for batch in loader(batch_size=3, shuffle=True)),
        lambda: peer("torch").utils.data.DataLoader(stream(list(zip(X, Y, strict=True))), 3),
    ],
)
def test_an_unknown_order_is_refused_beside_what_goes_by_position(make, name, beside):
    with pytest.raises(jrb.InputError, match=f"order is not known.*{name}"):
        read_data(make(), None, **beside)
    assert len(read_data(make(), None, None, jrb.L2(1), jrb.Targeted(1)).x) == len(X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: loader(batch_size=3),
        lambda: loader(batch_size=None),
        lambda: loader(batch_sampler=[[0, 1], [2, 3, 4, 5, 6]]),
        lambda: shuffling_batch_sampler().dataset,
        lambda: list(batch for batch in loader(batch_size=3)),  # noqa: C400
    ],
)
def test_the_advice_for_an_unknown_order_works(make):
    data = read_data(make(), None, LENGTHS, jrb.Linf(jrb.PerRow(LENGTHS)))
    np.testing.assert_equal(tuple(data), (X, Y, LENGTHS))


@pytest.mark.parametrize(
    "call",
    [
        lambda *data: jrb.evaluate(*data, key=KEY, row_ids=LENGTHS),
        lambda *data: jrb.minimum_perturbation(*data, key=KEY, row_ids=LENGTHS),
        lambda *data: jrb.audit(*data, x_adv=X),
    ],
)
def test_entry_points_refuse_an_unknown_order_beside_their_own_rows(call):
    batches = ((X[part], Y[part]) for part in PARTS)
    with pytest.raises(jrb.InputError, match=r"parted from (row_ids|x_adv)"):
        call(jrb.from_function(lambda x: x[:, 0]), jrb.Linf(0.1), batches, None)


def test_a_dataset_is_evaluated_and_refused_where_only_an_array_will_do():
    model = jrb.from_function(lambda x: x.reshape(len(x), -1)[:, 0] - 0.5, output="binary_logit")
    margins = X.reshape(len(X), -1)[:, 0] - 0.5
    arguments = model, jrb.Linf(0.2, bounds=None), tensors(X, margins > 0), None
    with pytest.raises(jrb.InputError, match=r"is a TensorDataset.*call jrb\.evaluate"):
        jrb.run(jrb.FGSM(), *arguments, key=KEY)
    report = jrb.evaluate(*arguments, key=KEY, attacks=[jrb.FGSM()], checks=False)
    np.testing.assert_array_equal(report.examples.success, abs(margins) < 0.2)


def test_labels_of_an_unknown_order_are_refused_too():
    with pytest.raises(jrb.InputError, match=r"parted from y.*list\(x\)"):
        read_data((X[part] for part in PARTS), Y)
    with pytest.raises(jrb.InputError, match=r"parted from x.*list\(y\)"):
        read_data([X[part] for part in PARTS], (Y[part] for part in PARTS))
    data = read_data([X[part] for part in PARTS], [Y[part] for part in PARTS])
    np.testing.assert_equal(tuple(data), (X, Y, None))


def test_a_series_in_another_order_than_its_frame_is_refused():
    x, y = pd.DataFrame(X[:, 0])[::-1], pd.Series(LENGTHS)
    with pytest.raises(jrb.InputError, match=r"y\.loc\[x\.index\].*y\.set_axis\(x\.index\)"):
        read_data(x, y)
    assert read_data(x, y.loc[x.index]).y.tolist() == LENGTHS[::-1].tolist()
    assert read_data(x, y.set_axis(x.index)).y.tolist() == LENGTHS.tolist()


class Indexed:
    """A dataset by PyTorch's protocol, which never raises an IndexError."""

    def __init__(self, row):
        self.row = row

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.row(index % len(X))


def tensors(*arrays):
    torch = peer("torch")
    return torch.utils.data.TensorDataset(*map(torch.tensor, arrays))


@pytest.mark.parametrize(
    ("make", "y", "context"),
    [
        (lambda: tensors(X, Y), Y, None),
        (lambda: tensors(X), None, None),
        (lambda: tensors(X, MASK, LENGTHS), MASK, LENGTHS),
        (lambda: peer("torch").utils.data.Subset(tensors(X, Y) + tensors(X, Y), range(7)), Y, None),
        (lambda: Indexed(lambda i: (X[i], int(Y[i]))), Y, None),
        (
            lambda: Indexed(lambda i: {"x": X[i].tolist(), "label": Y[i], "m": MASK[i]}),
            Y,
            {"m": MASK},
        ),
        (lambda: stream(list(zip(X, Y, strict=True))), Y, None),
        (lambda: list(zip(X, Y.tolist(), strict=True)), Y, None),
    ],
)
def test_a_dataset_gives_its_rows(make, y, context):
    np.testing.assert_equal(tuple(read_data(make(), None, needs_labels=False)), (X, y, context))
