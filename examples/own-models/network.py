"""Train a small network on synthetic tissue, and save it as ONNX and as a torch.export program."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from bcsdk_export.synthetic import stained_tissue

INPUT_SIZE = 64
CLASSES = ["benign", "malignant"]


def write_images(directory, seeds):
    """Save one image per seed in a class directory, and return (path, label) pairs.

    The darker images are labeled malignant.
    """
    examples = []
    for seed in seeds:
        pixels = stained_tissue(128, 96, seed)
        label = int(pixels[..., 0].mean() < 200)
        path = Path(directory, CLASSES[label], f"{seed}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        examples.append((path, label))
    return examples


def preprocess_image(path):
    """Apply the preprocessing that network.toml describes."""
    resized = Image.open(path).resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR)
    normalized = (np.array(resized) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(normalized, dtype=torch.float32).permute(2, 0, 1)


def train_model(examples):
    """Return a network fitted to (path, label) pairs, in evaluation mode."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)),
    )
    images = torch.stack([preprocess_image(path) for path, _ in examples])
    labels = torch.tensor([label for _, label in examples])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval()


if __name__ == "__main__":
    model = train_model(write_images("slides/train", range(48)))
    write_images("slides/new", range(48, 200))
    program = torch.export.export(model, (torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE),))
    torch.export.save(program, "network.pt2")
    torch.onnx.export(program, f="network.onnx", verbose=False)
