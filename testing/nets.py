"""The nets that benchmarks.training times, in their published proportions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

CLASSES = 100


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x))


class Concatenated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat((x, super().forward(x)), 1)


def conv_bn(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def stem() -> list[nn.Module]:
    return [conv_bn(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]


def classifier(layers: list[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def resnet(depths: tuple[int, ...], is_bottleneck: bool) -> nn.Module:
    layers, inputs = stem(), 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if is_bottleneck else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if is_bottleneck:
                body = [conv_bn(inputs, width, 1), nn.ReLU(True), conv_bn(width, width, 3, stride)]
                body += [nn.ReLU(True), conv_bn(width, outputs, 1)]
            else:
                body = [conv_bn(inputs, width, 3, stride), nn.ReLU(True), conv_bn(width, width, 3)]
            shortcut = conv_bn(inputs, outputs, 1, stride) if inputs != outputs else None
            layers += [Residual(nn.Sequential(*body), shortcut), nn.ReLU(True)]
            inputs = outputs
    return classifier(layers, inputs)


def mobilenet_v2() -> nn.Module:
    layers, inputs = [conv_bn(3, 32, 3, 2), nn.ReLU6(True)], 32
    stages = zip(
        (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True
    )
    for outputs, depth, stride in stages:
        for block in range(depth):
            width = inputs if outputs == 16 else 6 * inputs
            body = [conv_bn(inputs, width, 1), nn.ReLU6(True)] if width != inputs else []
            body += [conv_bn(width, width, 3, 1 if block else stride, width), nn.ReLU6(True)]
            whole = nn.Sequential(*body, conv_bn(width, outputs, 1))
            layers.append(Residual(whole) if block else whole)
            inputs = outputs
    return classifier([*layers, conv_bn(inputs, 1280, 1), nn.ReLU6(True)], 1280)


def densenet121() -> nn.Module:
    def bn_conv(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        return [nn.BatchNorm2d(inputs), nn.ReLU(True), conv]

    layers, width = stem(), 64
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            layers += [*bn_conv(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(depth):
            layers.append(Concatenated(*bn_conv(width, 128, 1), *bn_conv(128, 32, 3)))
            width += 32
    return classifier([*layers, nn.BatchNorm2d(width), nn.ReLU(True)], width)


def mlp(width: int = 1024) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (784, width, width):
        layers += [nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


NETS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-18": lambda: resnet((2, 2, 2, 2), is_bottleneck=False),
    "ResNet-50": lambda: resnet((3, 4, 6, 3), is_bottleneck=True),
    "MobileNetV2": mobilenet_v2,
    "DenseNet-121": densenet121,
    "MLP": mlp,
}
