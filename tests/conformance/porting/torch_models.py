"""PyTorch models, written as someone who ports by hand would write them."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F


class SmallCnn(nn.Module):
    def __init__(self, eps=1e-3, stride=2):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, stride)
        self.norm = nn.BatchNorm2d(4, eps)
        self.mix = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False)
        self.hidden = nn.Linear(64, 6)
        self.tidy = nn.LayerNorm(6, 1e-3)
        self.head = nn.Linear(6, 6)

    def forward(self, x):
        x = self.mix(self.norm(self.stem(F.pad(x.movedim(-1, 1), (0, 1, 0, 1)))).relu())
        return self.head(self.tidy(self.hidden(x.movedim(1, -1).flatten(1))))


class ConvNorm(nn.Sequential):
    def __init__(self, inputs, outputs):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        super().__init__(conv, nn.BatchNorm2d(outputs, 1e-3), nn.ReLU())


class SlimCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = ConvNorm(3, 4), ConvNorm(4, 4)
        self.sep = nn.Sequential(nn.Conv2d(4, 8, 3, 2, groups=4, bias=False), nn.Conv2d(8, 5, 1))
        self.fc1, self.fc2 = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        x = self.sep(self.conv2(self.conv1(x.movedim(-1, 1)))).relu()
        return self.fc2(self.fc1(x.mean((2, 3))).relu())


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.shortcut = nn.Identity()
        if inputs != 4 * width:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width))
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1), nn.BatchNorm2d(4 * width)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.shortcut(x)).relu()


RESNET_NAMES = {
    r"_0_(conv|bn)": r"/shortcut/\1",
    r"_(\d)_(conv|bn)": r"/\2\1",
    r"^conv(\d)_block": r"stage\1/block",
}


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64)
        self.blocks, inputs = [], 64
        for number, count in enumerate((3, 4, 6, 3)):
            stage, width = nn.Sequential(), 64 << number
            for index in range(count):
                stride = 2 if number and not index else 1
                stage.add_module(f"block{index + 1}", Bottleneck(inputs, width, stride))
                inputs = 4 * width
            self.add_module(f"stage{number + 2}", stage)
            self.blocks.append(stage)
        self.fc = nn.Linear(2048, 10)

    def forward(self, x):
        x = F.max_pool2d(self.bn(self.conv(x.movedim(-1, 1))).relu(), 3, 2, 1)
        return self.fc(nn.Sequential(*self.blocks)(x).mean((2, 3)))


def mobile_unit(inputs, outputs, size=1, stride=1, groups=1, is_linear=False):
    padding = nn.ZeroPad2d((0, 1, 0, 1) if stride == 2 else size // 2)
    conv = nn.Conv2d(inputs, outputs, size, stride, groups=groups, bias=False)
    return [padding, conv, nn.BatchNorm2d(outputs, 1e-3), nn.Identity() if is_linear else nn.ReLU6()]


class Inverted(nn.Sequential):
    def __init__(self, inputs, outputs, stride, expansion):
        wide = inputs * expansion
        expand = mobile_unit(inputs, wide) if expansion > 1 else []
        project = mobile_unit(wide, outputs, is_linear=True)
        super().__init__(*expand, *mobile_unit(wide, wide, 3, stride, wide), *project)
        self.is_residual = inputs == outputs and stride == 1

    def forward(self, x):
        return super().forward(x) + x if self.is_residual else super().forward(x)


class MobileNetV2(nn.Module):
    """No name is Keras's, so it ports by order."""

    def __init__(self):
        super().__init__()
        layers, inputs = mobile_unit(3, 32, 3, 2), 32
        stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
        for outputs, count, stride in stages:
            for index in range(count):
                layers.append(Inverted(inputs, outputs, 1 if index else stride, 1 if outputs == 16 else 6))
                inputs = outputs
        self.features = nn.Sequential(*layers, *mobile_unit(320, 1280))
        self.classifier = nn.Linear(1280, 10)

    def forward(self, x):
        return self.classifier(self.features(x.movedim(-1, 1)).mean((2, 3)))


def embedding_and_linear():
    return nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))


def two_layers():
    return nn.Sequential(OrderedDict(dense1=nn.Linear(4, 4), tanh=nn.Tanh(), dense2=nn.Linear(4, 4)))


def tanh_network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2), nn.Tanh())


def run(model, x, is_channels_first=False):
    x = torch.from_numpy(x)
    x = x.movedim(-1, 1) if is_channels_first else x
    with torch.no_grad():
        y = model.eval()(x, x, x) if isinstance(model, nn.MultiheadAttention) else model.eval()(x)
    y = y[0] if isinstance(y, tuple) else y
    return (y.movedim(1, -1) if is_channels_first else y).numpy()
