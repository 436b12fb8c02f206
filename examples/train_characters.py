"""Train a character-level language model twice from one seed, with and without `accelerate`.

    python examples/train_characters.py [--text FILE] [--steps N] [--plot FILE]

The default text is the Python language reference that ships with Python (PSF License).
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import nn

import recurra.torch

LENGTH, BATCH = 128, 16


class Model(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.embedding = nn.Embedding(characters, 32)
        self.gru = nn.GRU(32, 128, num_layers=2)
        self.head = nn.Linear(128, characters)

    def forward(self, codes):
        return self.head(self.gru(self.embedding(codes))[0])


def train(codes, steps, accelerated):
    """Each step's loss, and the time at which it ended, which includes compiling kernels."""
    torch.manual_seed(0)
    model = Model(int(codes.max()) + 1)
    if accelerated:
        recurra.torch.accelerate(model)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    losses, times, start = [], [], time.perf_counter()
    for _ in range(steps):
        text = codes[torch.arange(LENGTH + 1)[:, None] + torch.randint(len(codes) - LENGTH, (BATCH,))]
        loss = nn.functional.cross_entropy(model(text[:-1]).flatten(0, 1), text[1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return losses, times


def plot(runs, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (name, (losses, times)), width in zip(runs.items(), (2.5, 1), strict=True):
        by_step.plot(losses, label=name, linewidth=width)
        by_time.plot(times, losses, linewidth=1)
    by_step.set(xlabel="step", ylabel="loss (nats a character)")
    by_time.set(xlabel="seconds")
    by_step.legend()
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="any text file; it is modelled byte by byte")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default="training.png")
    options = parser.parse_args(arguments)
    text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    if len(text) <= LENGTH or options.steps < 1:
        parser.error(f"expected more than {LENGTH} bytes of text, and at least one step")
    codes = torch.tensor(list(text)).unique(return_inverse=True)[1]
    runs = {"PyTorch": train(codes, options.steps, False), "recurra": train(codes, options.steps, True)}
    for name, (losses, times) in runs.items():
        print(f"{name}: loss {losses[-1]:.4f} after {times[-1]:.1f} s")
    gap = max(abs(a - b) for a, b in zip(runs["PyTorch"][0], runs["recurra"][0], strict=True))
    print(f"largest difference in loss at any step: {gap:.1e}; plot in {options.plot}")
    plot(runs, options.plot)
    return runs


if __name__ == "__main__":
    main()
