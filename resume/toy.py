"""What the recipes share, none of it about checkpoints: a small problem, its model, and a way to die."""

import hashlib
import os
import signal

import torch
from torch import nn


def example(number):
    """A fixed point with fresh noise, as an augmentation would give, and its target."""
    point = torch.randn(8, generator=torch.Generator().manual_seed(number))
    return point + 0.05 * torch.randn(8), point[:4].sum(0, keepdim=True)


def build_model():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))


def update(model, optimizer, batch):
    inputs, targets = batch
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()


def weights_digest(model):
    return hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy()).hexdigest()[:16]


def die():
    os.kill(os.getpid(), signal.SIGKILL)
