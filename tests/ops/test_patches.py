import math

import pytest
import torch
from contract import tiny
from torch.nn import functional as F

from feint.ops import patches


def draw_uniform(*shape, seed=0):
    return torch.rand(shape, generator=tiny.make_generator(seed), dtype=torch.float64)


@pytest.mark.parametrize("quarter_turns", range(4))
def test_aligned_patch_equals_slice_assignment(quarter_turns):
    images, patch = draw_uniform(1, 3, 9, 14), draw_uniform(1, 3, 4, 4, seed=1)
    placements = torch.tensor([[4, quarter_turns * math.pi / 2, 9, 3]], dtype=torch.float64)
    expected = images.clone()
    expected[..., 1:5, 7:11] = patch.rot90(quarter_turns, (2, 3))
    assert torch.allclose(patches.paste_patches(images, patch, placements), expected)


@pytest.mark.parametrize("resolution", [2, 7, 16], ids=["enlarged", "similar", "reduced"])
def test_gradient_equals_that_of_grid_sample(resolution):
    images, weights = draw_uniform(5, 2, 13, 20), draw_uniform(5, 2, 13, 20, seed=1)
    patch = draw_uniform(1, 2, resolution, resolution).requires_grad_()
    placements = patches.sample_placements(draw_uniform(5, 4), 13, 20, 0.3, 0.5, 180)
    placements[0, 2:] = 0  # partly outside the image
    side, angle, x, y = placements.T
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    offset = torch.stack([10 - x, 6.5 - y], 1)[..., None]
    theta = torch.cat([rotation * torch.tensor([10, 6.5]), rotation @ offset], 2)
    grid = F.affine_grid(theta * 2 / side[:, None, None], images.shape, align_corners=False)
    warped = F.grid_sample(patch.expand(5, -1, -1, -1), grid, align_corners=False)
    pasted = patches.paste_patches(images, patch, placements)
    actual, expected = (
        torch.autograd.grad((output * weights).sum(), patch)[0] for output in (pasted, warped)
    )
    assert torch.allclose(actual, expected)


def test_placements_cover_the_requested_area_and_reach_every_edge():
    placements = patches.sample_placements(draw_uniform(200, 4), 40, 64, 0.1, 0.5, 45)
    images = torch.zeros(200, 1, 40, 64, dtype=torch.float64)
    coverage = patches.paste_patches(images, images.new_ones(1, 1, 16, 16), placements)
    fractions = coverage.mean((1, 2, 3))
    assert torch.allclose(fractions, placements[:, 0] ** 2 / (40 * 64), rtol=0.06)
    assert 0.023 < fractions.min() < 0.03 < 0.095 < fractions.max() < 0.101
    union = coverage.amax((0, 1)) > 0.2
    assert union.any(0).all()
    assert union.any(1).all()
