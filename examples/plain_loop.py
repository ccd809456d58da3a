"""A plain PyTorch loop that saves, and goes on with a lower rate."""

import io

import torch
from sklearn.datasets import load_digits
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

import optim_registry

images, labels = map(torch.tensor, load_digits(return_X_y=True))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def build(**options: float) -> tuple[Optimizer, CosineAnnealingLR]:
    optimizer = optim_registry.create("adamp", model, **options)
    return optimizer, CosineAnnealingLR(optimizer, T_max=200)


def train(optimizer: Optimizer, scheduler: CosineAnnealingLR) -> None:
    for _ in range(100):
        batch = torch.randint(len(labels), (64,))
        loss = torch.nn.functional.cross_entropy(model(images[batch].float() / 16), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    print(f"step {scheduler.last_epoch}: loss {loss:.3f}")


optimizer, scheduler = build(lr=1e-2, weight_decay=0.01)
train(optimizer, scheduler)
file = io.BytesIO()
torch.save([optimizer.state_dict(), scheduler.state_dict()], file)

optimizer, scheduler = build(lr=5e-3)  # the new rate wins, and the omitted decay is kept
saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
optimizer.load_state_dict(saved[0])
scheduler.load_state_dict(saved[1])
optim_registry.resume(optimizer, scheduler)
train(optimizer, scheduler)
