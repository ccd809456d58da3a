"""Plot the rate and momentum that AutoAdam chooses for each tensor over a run."""

import argparse

import torch
from matplotlib import pyplot
from sklearn.datasets import load_digits

from optim_registry import AutoAdam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--published", action="store_true", help="the authors' rule, not the default")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--out", default="auto_adam.png")
args = parser.parse_args()

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = AutoAdam.published(model) if args.published else AutoAdam(model.parameters())
history = []
for _ in range(args.steps):
    batch = torch.randint(len(labels), (64,))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images[batch].float() / 16), labels[batch]).backward()
    optimizer.step()
    history.append(optimizer.auto_params())

figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for panel, key in zip(panels, ("lr", "momentum"), strict=True):
    for name, weight in model.named_parameters():
        panel.plot([chosen[weight][key] for chosen in history], label=name)
    panel.set(title=key, xlabel="step")
panels[0].legend()
figure.savefig(args.out)
print("wrote", args.out)
