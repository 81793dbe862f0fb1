from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from feint import FeintError, load_images
from feint.io.images.sampling import select_ids


@pytest.fixture
def archive(tmp_path):
    """300 images in 10 classes of equal size, whose first two pixels encode their index."""
    images = np.zeros((300, 4, 4, 3), np.uint8)
    images[:, 0, 0, 0], images[:, 0, 1, 0] = np.divmod(np.arange(300), 256)
    np.savez(tmp_path / "test.npz", images=images, labels=np.arange(300) % 10)
    return tmp_path / "test.npz"


@pytest.fixture
def directory(tmp_path, write_image):
    """The names, in id order: 0/=a.png, 0/b.png, 0/c.png, 1/c.png, 1/d.png and 1/é.png."""
    for name in ("0/=a", "0/b", "0/c", "1/c", "1/d", "1/é"):
        write_image(f"data/{name}.png")
    return tmp_path / "data"


def sample_ids(classes, limit, seed):
    return select_ids(classes, classes, ids=None, first=None, limit=limit, seed=seed)


@pytest.mark.parametrize("seed", [0, 1])
def test_smaller_limit_is_a_subset_with_balanced_classes(archive, seed):
    samples = [load_images(archive, limit=limit, seed=seed) for limit in (1, 15, 100, 200, 299)]
    assert [len(sample) for sample in samples] == [1, 15, 100, 200, 299]
    for smaller, larger in pairwise(samples):
        assert set(smaller.ids.tolist()) < set(larger.ids.tolist())
        counts = larger.labels.bincount(minlength=10)
        assert counts.max() - counts.min() <= 1


@pytest.mark.parametrize("limit", [1, 3])
def test_inclusion_probability_is_equal_with_unbalanced_classes(limit):
    classes, seed_count = ["a"] * 9 + ["b"] * 2 + ["c"], 3000
    counts = Counter(i for seed in range(seed_count) for i in sample_ids(classes, limit, seed))
    for index in range(len(classes)):
        assert binomtest(counts[index], seed_count, limit / len(classes)).pvalue > 1e-4


def test_first_and_ids_select_pixels_labels_and_order(archive):
    assert load_images(archive, first=3).ids.tolist() == [0, 1, 2]
    assert len(load_images(archive, first=999)) == 300
    for ids in ([299, 7, 21], np.array([299, 7, 21]), torch.tensor([299, 7, 21])):
        loaded = load_images(archive, ids=ids)
        high, low = (loaded.images[:, 0, 0, :2] * 255).round().T
        assert (high * 256 + low).tolist() == loaded.ids.tolist() == [299, 7, 21]
        assert loaded.labels.tolist() == [9, 7, 1]
    assert load_images(archive, ids=[299, 7, 21], first=2).ids.tolist() == [299, 7]
    sample = load_images(archive, ids=range(100, 200), limit=10)
    assert sorted(sample.labels.tolist()) == list(range(10))
    assert set(sample.ids.tolist()) <= set(range(100, 200))


def test_first_warns_if_the_source_is_ordered_by_class(directory, archive):
    with pytest.warns(UserWarning, match="only 1 of 2 classes"):
        assert load_images(directory, first=3).load_warnings
    assert not load_images(archive, first=3).load_warnings


@pytest.mark.parametrize(
    "text",
    [
        "5\n0\n3\n",
        "5, 0, 3",
        "\ufeff# a comment\r\n5.0\r\n\r\n0.0\r\n3.0\r\n",
        "My sample\nLabel;ID\n1;5\n0;0\n1;3\n",
        "1/é.png\n0/=a.png\n1/c.png\n",
        "é\n=A.PNG\nval\\1\\c.png\n",
        "id,name\n9,1/é.png\n8,'=a.png\n7,1/c.png\n",
    ],
)
def test_ids_are_read_from_a_file(directory, tmp_path, text):
    (tmp_path / "ids.txt").write_text(text, encoding="utf-8", newline="")
    assert load_images(directory, ids=tmp_path / "ids.txt").ids.tolist() == [5, 0, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no image"),
        ("1\n6\n", "lists 6, but the ids of the 6 images are 0 to 5"),
        ("1\n1\n", "lists 1 twice"),
        ("c.png", "could be 0/c.png, 1/c.png"),
        ("b.png\nz.png", "not there: z.png"),
        ("1\n2\nTotal\n", "mixes ids with the text Total"),
        ("1,0\n2,0\n", "Line 1 .* several cells"),
        ("id,label\n1,0\n,0\n", "Line 3 .* has no id"),
    ],
)
def test_invalid_id_file_is_rejected(directory, tmp_path, text, message):
    (tmp_path / "ids.txt").write_text(text)
    with pytest.raises(FeintError, match=message):
        load_images(directory, ids=tmp_path / "ids.txt")


def test_numbers_that_are_also_file_names_need_a_heading(tmp_path, write_image):
    for stem in ("1", "2", "3"):
        write_image(f"data/{stem}.png")
    path = tmp_path / "ids.txt"
    path.write_text("2\n")
    with pytest.raises(FeintError, match=r"an id or the file 2\.png"):
        load_images(tmp_path / "data", ids=path)
    for heading, expected in (("index", "3.png"), ("file", "2.png")):
        path.write_text(f"{heading}\n2\n")
        assert load_images(tmp_path / "data", ids=path).names == [expected]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"limit": 2, "first": 2}, "either limit=2"),
        ({"first": 0}, "first"),
        ({"ids": []}, "lists no image"),
        ({"ids": 3}, "must be a list"),
        ({"ids": [-1]}, "lists -1"),
        ({"ids": [1.5]}, "only integers"),
        ({"ids": torch.tensor([True, False])}, "only integers"),
        ({"ids": "missing.txt"}, "Cannot read the ids in missing.txt"),
    ],
)
def test_invalid_selection_is_rejected(archive, keywords, message):
    with pytest.raises(FeintError, match=message):
        load_images(archive, **keywords)
