"""Second-order MAML (Finn et al., 2017) on a small ResNet-12, with Adafactor in the outer loop.

The task is 3-way, 1-shot classification of scikit-learn's handwritten digits. Labels are shuffled
in each episode, so the network must adapt; evaluation uses images that training never sees.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

import optim_registry

WAYS, QUERIES, INNER_RATE = 3, 5, 0.1


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, pool: int) -> None:
        super().__init__()

        def convolution(width: int, size: int) -> list[nn.Module]:
            norm = nn.BatchNorm2d(outputs, track_running_stats=False)
            return [nn.Conv2d(width, outputs, size, padding="same", bias=False), norm]

        self.body = nn.Sequential(
            *[*convolution(inputs, 3), nn.LeakyReLU(0.1), *convolution(outputs, 3)],
            *[nn.LeakyReLU(0.1), *convolution(outputs, 3)],
        )
        self.shortcut = nn.Sequential(*convolution(inputs, 1))
        self.out = nn.Sequential(nn.LeakyReLU(0.1), nn.MaxPool2d(pool))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(self.body(x) + self.shortcut(x))


def episode(
    model: nn.Module, by_digit: list[torch.Tensor], train: bool
) -> tuple[torch.Tensor, float]:
    """Adapt to one example of each class, and return the loss and accuracy on the queries."""
    chosen = [by_digit[digit] for digit in torch.randperm(10)[:WAYS]]
    drawn = [x[torch.randperm(len(x))[: 1 + QUERIES]] for x in chosen]
    images = torch.stack(drawn, 1).flatten(0, 1)  # one example of each class, then the queries
    labels = torch.arange(WAYS).repeat(1 + QUERIES)
    weights = dict(model.named_parameters())
    loss = cross_entropy(model(images)[:WAYS], labels[:WAYS])
    grads = torch.autograd.grad(loss, list(weights.values()), create_graph=train)
    adapted = {
        name: w - INNER_RATE * g for (name, w), g in zip(weights.items(), grads, strict=True)
    }
    logits, labels = functional_call(model, adapted, images)[WAYS:], labels[WAYS:]
    return cross_entropy(logits, labels), float((logits.argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factor-by", default="last_two", choices=["last_two", "channels"])
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    torch.manual_seed(0)
    images, digits = map(torch.tensor, load_digits(return_X_y=True))
    by_digit = [images[digits == digit].float().view(-1, 1, 8, 8) / 16 for digit in range(10)]
    blocks = Block(1, 8, 1), Block(8, 16, 2), Block(16, 16, 1), Block(16, 32, 2)
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128, WAYS))
    optimizer = optim_registry.create("adafactor", model, factor_by=args.factor_by)

    for step in range(args.steps + 1):
        if step % 100 == 0 or step == args.steps:
            scores = [episode(model, [x[130:] for x in by_digit], False)[1] for _ in range(60)]
            print(f"step {step}: query accuracy {sum(scores) / len(scores):.1%}", flush=True)
        optimizer.zero_grad()
        episode(model, [x[:130] for x in by_digit], True)[0].backward()
        optimizer.step()


if __name__ == "__main__":
    main()
