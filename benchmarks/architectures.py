"""CIFAR-10 architectures of the robustness literature, which timm and torchvision lack."""

import torch
import torchvision
from timm.models import VisionTransformer
from torch import nn


class PreActivationBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride, activation):
        super().__init__()
        self.preactivation = nn.Sequential(nn.BatchNorm2d(in_channels), activation())
        self.residual = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            activation(),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
        )
        self.projection = None
        if stride > 1 or in_channels != out_channels:
            self.projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)

    def forward(self, inputs):
        activated = self.preactivation(inputs)
        shortcut = inputs if self.projection is None else self.projection(activated)
        return shortcut + self.residual(activated)


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4914, 0.4822, 0.4465]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.2471, 0.2435, 0.2616]).view(3, 1, 1))

    def forward(self, images):
        return (images - self.mean) / self.std


def build_wide_resnet(depth, width, activation=nn.ReLU):
    """WRN-`depth`-`width` (Zagoruyko and Komodakis, 2016) for 10 classes."""
    layers, channels = [Normalize(), nn.Conv2d(3, 16, 3, 1, 1, bias=False)], 16
    for stage, stride in enumerate((1, 2, 2)):
        for index in range((depth - 4) // 6):
            out_channels = 16 * 2**stage * width
            layers.append(
                PreActivationBlock(channels, out_channels, 1 if index else stride, activation)
            )
            channels = out_channels
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), activation(), *head)


def build_cifar_resnet18():
    """ResNet-18 with a 3x3 stem and no max pooling, for 10 classes."""
    network = torchvision.models.resnet18(num_classes=10)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return nn.Sequential(Normalize(), network)


def build_wrn_16_4():
    return build_wide_resnet(16, 4)


def build_wrn_16_1():
    return build_wide_resnet(16, 1)


def build_wrn_16_1_silu():
    return build_wide_resnet(16, 1, nn.SiLU)


def build_small_vit():
    """A GELU vision transformer with 64 patches, 6 blocks and 0.8 million parameters."""
    sizes = {"embed_dim": 128, "depth": 6, "num_heads": 4, "mlp_ratio": 2}
    network = VisionTransformer(32, 4, num_classes=10, global_pool="avg", **sizes)
    return nn.Sequential(Normalize(), network)
