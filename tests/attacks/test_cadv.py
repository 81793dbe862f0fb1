from importlib.resources import files

import pytest
import torch
from contract import tiny
from PIL import Image
from tiny_texture import IdentityColouriser
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor

from feint import FeintError, nets
from feint.attacks.colour.cadv import CAdv, cluster_colors, sample_hint_mask
from feint.core.fields import describe_value
from feint.core.random_keys import RandomKeys
from feint.nets.trainers.colouriser import ColouriserTrainer, recolor_images, split_lab
from feint.ops.color import rgb_to_lab

RANDOM_KEYS = RandomKeys.from_ids(0, torch.arange(1))


def load_demo_images():
    paths = sorted((files("feint") / "demo_photos").glob("*.png"))
    return torch.stack([pil_to_tensor(Image.open(path).convert("RGB")) for path in paths]) / 255


def make_stripes(values):
    """Return one image of 12 x 40 cells, with ten columns for each of four values."""
    return torch.tensor(values).T.repeat_interleave(10, 1)[None, :, None].expand(-1, -1, 12, -1)


def test_clusters_match_regions_of_uniform_color():
    chroma = make_stripes([[0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]])
    interiors = cluster_colors(chroma, 8, RANDOM_KEYS).view(12, 4, 10)[:, :, 2:-2]
    assert (interiors == interiors[:1, :, :1]).all()
    assert len(interiors.unique()) == 4


@pytest.mark.parametrize(("anchored", "expected"), [(1, {2}), (2, {0, 2}), (4, {0, 1, 2, 3})])
def test_hints_lie_in_the_clusters_of_lowest_entropy(anchored, expected):
    clusters = make_stripes([[0], [2], [5], [7]]).flatten(1)  # the other clusters are empty
    entropy = make_stripes([[2.0], [4.0], [1.0], [3.0]])
    mask = sample_hint_mask(
        clusters, entropy, anchored=anchored, hint_count=50, random_keys=RANDOM_KEYS
    )
    assert mask.sum() == 50
    assert set((mask.nonzero()[:, 3] // 10).tolist()) == expected


def test_hints_stay_inside_small_clusters():
    clusters, entropy = (
        make_stripes([[0], [1], [2], [3]]).flatten(1),
        make_stripes([[1.0], [2], [3], [4]]),
    )
    mask = sample_hint_mask(clusters, entropy, anchored=1, hint_count=1000, random_keys=RANDOM_KEYS)
    assert torch.equal(mask.bool(), entropy == 1)


@pytest.mark.parametrize("tune", ["hints", "weights"])
def test_only_chroma_changes_and_the_colorizer_is_unmodified(tune):
    (images, labels), colorizer = tiny.make_samples(4), nets.shipped("colouriser")
    before, model, targets = describe_value(colorizer), tiny.build_cnn(), tiny.shift_labels(labels)
    result = CAdv(tune=tune, steps=60)(model, images, labels, targets=targets, seed=0)
    assert (tiny.predict(model, result.images) == targets).sum() >= 2
    in_gamut = ((result.images > 0) & (result.images < 1)).all(1)
    change = rgb_to_lab(result.images) - rgb_to_lab(images)
    assert in_gamut.float().mean() > 0.5
    assert change[:, 0][in_gamut].abs().max() < 0.05
    assert change[:, 1:].abs().max() > 5
    assert describe_value(colorizer) == before
    assert all(weight.grad is None for weight in colorizer.parameters())


def test_each_image_tunes_its_own_weights(monkeypatch):
    model, (images, labels) = tiny.build_cnn().double(), tiny.make_samples(3)
    attack = CAdv(tune="weights", steps=2, early_stop=False)
    batched = attack(model, images.double(), labels, seed=0)
    monkeypatch.setattr("feint.attacks.colour.cadv._MAX_TUNED_WEIGHTS", 1)
    assert torch.allclose(attack(model, images.double(), labels, seed=0).images, batched.images)


def test_fifty_hints_improve_the_shipped_colorizer_by_3_db_over_gray():
    images = load_demo_images()
    lab = rgb_to_lab(images)
    gray, chroma = split_lab(lab)
    priorities = torch.rand(len(images), chroma[0, 0].numel(), generator=tiny.make_generator(0))
    mask = (priorities.argsort(1) < 50).float().view_as(chroma[:, :1])
    hinted_error, gray_error = (
        F.mse_loss(recolor_images(lab[:, :1], predicted), images)
        for predicted in (nets.shipped("colouriser")(gray, chroma, mask), 0 * chroma)
    )
    assert 10 * (gray_error / hinted_error).log10() >= 3


def test_colorizer_ignores_hints_outside_the_mask():
    gray, chroma = split_lab(rgb_to_lab(tiny.make_gray_images(1, (3, 9, 13))))
    colorizer, mask = nets.shipped("colouriser"), torch.zeros(1, 1, 9, 13)
    assert torch.equal(colorizer(gray, chroma, mask), colorizer(gray, -chroma, mask))


def test_colorizer_learns_which_lightness_determines_the_color(tmp_path):
    """Dark images are always blue, and light images have any hue."""
    colors = [[0.05, 0.05, 0.4]] * 4 + [
        [1, 0.6, 0.6],
        [0.4, 0.8, 0.4],
        [0.7, 0.7, 1],
        [0.8, 0.7, 0],
    ]
    images = torch.tensor(colors)[..., None, None].expand(-1, -1, 6, 6)
    ColouriserTrainer(steps=80, width=8, learning_rate=0.02)(images, out=tmp_path / "c.safetensors")
    colorizer = nets.load(tmp_path / "c.safetensors", "colouriser")
    gray, chroma = split_lab(rgb_to_lab(images))
    unhinted = colorizer(gray, chroma, torch.zeros_like(chroma[:, :1]))
    entropy = colorizer.compute_entropy(gray).mean((1, 2, 3))
    assert (unhinted - chroma)[:4].abs().mean() < chroma[:4].abs().mean() / 2
    assert entropy[:4].max() < entropy[4:].min()


def test_settings_distinguish_colorizers():
    assert CAdv().get_settings() != CAdv(weights=IdentityColouriser()).get_settings()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"anchored": 9}, "at most the 8 clusters"),
        ({"hints": 0}, "hints must be"),
        ({"tune": "mask"}, "'hints', 'weights'"),
        ({"weights": nn.Identity()}, "feint train colouriser"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(FeintError, match=message):
        CAdv(**settings)
