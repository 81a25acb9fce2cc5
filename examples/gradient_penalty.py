"""A Wasserstein critic with a gradient penalty: three forwards and a double backward."""

import torch
import torch.nn.functional as F
from torch import nn

import tightfit

BUDGET = "400MiB"


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, hidden):
        return F.leaky_relu(hidden + super().forward(hidden), 0.2)


def build(width=32, depth=8):
    torch.manual_seed(0)
    blocks = [Block(width) for _ in range(depth)]
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1)
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *pooled)


def train(critic, budget, steps=6, side=48):
    optimizer = torch.optim.Adam(critic.parameters(), 1e-4, betas=(0.0, 0.9))
    if budget:
        tightfit.apply(critic, budget, optimizer=optimizer)  # The only new line.

    torch.manual_seed(0)
    losses = []
    for _ in range(steps):
        real = F.interpolate(torch.randn(16, 3, 8, 8), side, mode="bilinear")
        fake = torch.randn_like(real)
        distance = critic(fake).mean() - critic(real).mean()
        between = torch.lerp(real, fake, torch.rand(16, 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        loss = distance + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    model = build()
    print(train(model, BUDGET))
    print(tightfit.report(model))
