"""Compare `train` on a CUDA device with a standard PyTorch loop that trains one member at a time.

python -m benchmarks.gpu_training [EPOCHS] [MEMBERS]

Both train the same network on the same synthetic images, with the same batch size, optimizer, schedule and
augmentation, keep the epoch with the lowest validation loss, and score the test rows. The baseline uses mixed
precision, channels-last memory and cuDNN's autotuner, and keeps the images on the device. The duration of `train` also
includes preparing the images and writing the checkpoints and predictions.
"""

import copy
import math
import sys
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.common import time_function
from evenhand.train import train
from evenhand.train._batches import IMAGENET_NORMALIZATION
from evenhand.train._networks import build_network
from evenhand.train._settings import Settings
from evenhand.train._timm import resolve_image_transform

SPLIT_SIZES = {"train": 25_600, "validation": 2_560, "test": 5_120}
NETWORKS = (("cnn", 32), ("cnn", 64), ("timm/resnet18", 64))
CLASS_COUNT = 4
BATCH_SIZE = 128
LEARNING_RATE = 0.001


def generate_images(image_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Generate noisy images of horizontal stripes with a random phase, whose frequency is the label."""
    rng = np.random.default_rng(0)
    row_count = sum(SPLIT_SIZES.values())
    labels = rng.integers(CLASS_COUNT, size=row_count)
    angles = 2 * np.pi * ((4 + 2 * labels[:, None]) * np.arange(image_size) / image_size + rng.random((row_count, 1)))
    stripes = (rng.uniform(0, 20, (row_count, 1)) * np.sin(angles)).astype(np.float32)
    noise = 40 * rng.standard_normal((row_count, image_size, image_size, 3), dtype=np.float32)
    return (128 + stripes[..., None, None] + noise).clip(0, 255).astype(np.uint8), labels


def preprocess_images(name: str, images: np.ndarray) -> np.ndarray:
    """Apply the resizing and cropping that `train` applies for the network. It is not part of the baseline's time."""
    _, transform = resolve_image_transform(Settings(network=(name,)))
    if transform is None:
        return images
    return np.stack([transform.resize_image(Image.fromarray(image), len(image)) for image in images])


def run_baseline(name: str, images: np.ndarray, labels: np.ndarray, epoch_count: int, member_count: int) -> np.ndarray:
    """Train with the standard loop, and return the test probabilities, of shape (member, row, class)."""
    pixels, targets = torch.from_numpy(images).cuda(), torch.from_numpy(labels).cuda()
    mean, sd = (255 * torch.tensor(values).view(3, 1, 1).cuda() for values in IMAGENET_NORMALIZATION)
    inputs = (pixels.permute(0, 3, 1, 2) - mean) / sd
    training_indices, validation_indices, test_indices = torch.arange(len(labels)).cuda().split([*SPLIT_SIZES.values()])

    @torch.no_grad()
    @torch.autocast("cuda", torch.bfloat16)
    def compute_logits(network: torch.nn.Module, row_indices: torch.Tensor) -> torch.Tensor:
        network.eval()
        return torch.cat([network(inputs[batch_indices]) for batch_indices in row_indices.split(512)]).float()

    probabilities = []
    for member in range(member_count):
        torch.manual_seed(member)
        network = build_network(name, inputs.shape[1:], CLASS_COUNT, Settings())
        network.to("cuda", memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.01)
        step_count = epoch_count * math.ceil(len(training_indices) / BATCH_SIZE)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count, cycle_momentum=False)
        best_loss, best_state = math.inf, {}
        for _ in range(epoch_count):
            network.train()
            for row_indices in torch.randperm(len(training_indices), device="cuda").split(BATCH_SIZE):
                batch = inputs[row_indices]
                batch = torch.where(torch.rand(len(batch), 1, 1, 1, device="cuda") < 0.5, batch.flip(-1), batch)
                with torch.autocast("cuda", torch.bfloat16):
                    loss = functional.cross_entropy(network(batch), targets[row_indices])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
            loss = functional.cross_entropy(compute_logits(network, validation_indices), targets[validation_indices])
            if loss.item() < best_loss:
                best_loss, best_state = loss.item(), copy.deepcopy(network.state_dict())
        network.load_state_dict(best_state)
        probabilities.append(compute_logits(network, test_indices).softmax(dim=1).cpu().numpy())
    return np.stack(probabilities)


def run_evenhand(name: str, images: np.ndarray, labels: np.ndarray, epoch_count: int, member_count: int) -> np.ndarray:
    """Train with `train`, and return the test probabilities, of shape (member, row, class)."""
    splits = np.repeat(list(SPLIT_SIZES), list(SPLIT_SIZES.values()))
    with TemporaryDirectory() as directory:
        trained = train(
            pl.DataFrame({"image": pl.Series(images), "label": labels, "split": splits}),
            label="label",
            split="split",
            images="image",
            image_size=images.shape[1],
            augment="flip",
            network=name,
            members=member_count,
            epochs=epoch_count,
            batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            out=directory,
        )
        return np.array(trained.test.scores[0])


def main(epoch_count: int = 12, member_count: int = 10) -> None:
    """Print a Markdown table of training images per second, and of the members' mean test accuracy."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA device.")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {member_count} members, {epoch_count} epochs\n")
    print("| Network | Baseline images/s | Accuracy | evenhand images/s | Accuracy | Ratio |\n" + "|---" * 6 + "|")
    for name, image_size in NETWORKS:
        images, labels = generate_images(image_size)
        cells, throughputs = [f"{name}, {image_size} pixels"], []
        for run_training in (
            partial(run_baseline, name, preprocess_images(name, images), labels),
            partial(run_evenhand, name, images, labels),
        ):
            run_training(1, 1)  # Loads the libraries and kernels outside the timed call.
            seconds, scores = time_function(partial(run_training, epoch_count, member_count), 1)
            throughputs.append(member_count * epoch_count * SPLIT_SIZES["train"] / seconds)
            accuracies = 100 * (scores.argmax(axis=-1) == labels[-SPLIT_SIZES["test"] :]).mean(axis=1)
            cells += [f"{throughputs[-1]:,.0f}", f"{accuracies.mean():.1f}% ± {accuracies.std():.1f}"]
        print(f"| {' | '.join(cells)} | {throughputs[1] / throughputs[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
