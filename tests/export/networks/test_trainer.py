import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchvision.ops import sigmoid_focal_loss

from bcsdk.errors import UsageError
from bcsdk_export.networks.augment import Augmentation, augment_images
from bcsdk_export.networks.backbones import Backbone, Block
from bcsdk_export.networks.loaders import AugmentingLoader, CachingLoader, predict
from bcsdk_export.networks.losses import compute_focal_loss, compute_similarity
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.schedule import Phase, Schedule
from bcsdk_export.networks.trainer import fit

LABELS = np.arange(48) % 2
IMAGES = (
    np.random.default_rng(0).integers(0, 150, (48, 12, 12, 1)) + 80 * LABELS[:, None, None, None]
).astype(np.uint8)
TRAIN = np.arange(33)
VALIDATION = np.arange(33, 48)
LOADER = AugmentingLoader(IMAGES, Augmentation(quarter_turns=True))


def create_network(seed=0, **options):
    torch.manual_seed(seed)
    blocks = [
        Block(nn.Sequential(nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU()), stage, b)
        for stage, (a, b) in enumerate([(3, 4), (4, 8)])
    ]
    return ImageClassifier(Backbone("small", blocks), 2, dropout=0.1, norm=True, **options)


def is_same_state(first, second):
    return all(torch.equal(value, second[name]) for name, value in first.items())


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_fit_separates_classes(optimizer):
    network = create_network()
    fit([network], LOADER, LABELS, TRAIN, Schedule((Phase(8, 0.03),), 8, optimizer))
    probabilities, features = predict(network, LOADER, VALIDATION)
    assert (probabilities.argmax(1) == LABELS[VALIDATION]).all()
    assert features.shape == (len(VALIDATION), 8)


def test_one_cycle_warms_up_and_anneals_step_by_step():
    rates = []
    schedule = Schedule((Phase(10, 0.01),), 4, decay="one_cycle")
    with register_optimizer_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"])):
        fit([create_network()], LOADER, LABELS, TRAIN[:32], schedule)
    assert len(rates) == 80 and np.argmax(rates) == 3
    assert max(rates) == pytest.approx(0.01, rel=0.01)
    assert (np.diff(rates[3:]) < 0).all() and rates[-1] < 1e-5


class InterruptingLoader(AugmentingLoader):
    def __init__(self, remaining_batches):
        super().__init__(LOADER.images, LOADER.augmentation)
        self.remaining_batches = remaining_batches

    def load_batch(self, networks, rows, view=0):
        self.remaining_batches -= view is None
        if self.remaining_batches < 0:
            raise KeyboardInterrupt
        return super().load_batch(networks, rows, view)


@pytest.mark.parametrize("decay", ["cosine", "plateau", "one_cycle"])
def test_resumed_fit_matches_uninterrupted_fit(tmp_path, decay):
    phases = (Phase(2, 0.01, 0, 0), Phase(3, 0.01, 0.1))
    schedule = Schedule(phases, decay=decay, decay_epochs=2, diversity=0.1, clip_norm=1)

    def run_fit(loader, checkpoint, seed=0):
        pair = [create_network(0), create_network(1)]
        options = {"validation": VALIDATION, "checkpoint": checkpoint, "seed": seed}
        return fit(pair, loader, LABELS, TRAIN, schedule, **options), pair[1].state_dict()

    history, weights = run_fit(LOADER, None)
    with pytest.raises(KeyboardInterrupt):
        run_fit(InterruptingLoader(10), tmp_path / "run.pt")
    for remaining_batches in (6, 0):
        resumed = run_fit(InterruptingLoader(remaining_batches), tmp_path / "run.pt")
        assert resumed[0] == history
        assert is_same_state(weights, resumed[1])
    assert run_fit(LOADER, tmp_path / "run.pt", seed=1)[0] != history


def test_early_stopping_keeps_best_weights():
    flipped = LABELS.copy()
    flipped[VALIDATION] ^= 1
    network = create_network()
    schedule = Schedule((Phase(30, 0.03),), early_stopping_epochs=2)
    history = fit([network], LOADER, flipped, TRAIN, schedule, validation=VALIDATION)
    assert len(history.training) == history.best_epoch + 2
    final_loss = -np.log(
        predict(network, LOADER, VALIDATION)[0][np.arange(len(VALIDATION)), flipped[VALIDATION]]
    ).mean()
    assert final_loss <= min(history.validation) + 1e-4


def test_caching_loader_matches_augmenting_loader_and_trunk_stays_frozen():
    network = create_network(trainable=1, taps=[0])
    trunk = {name: value.clone() for name, value in network.blocks[0].state_dict().items()}
    tail = network.copy_tail_state()
    cache = CachingLoader([network], IMAGES, LOADER.augmentation, view_count=3, seed=0)
    fit([network], cache, LABELS, TRAIN, Schedule((Phase(2, 0.01),)))
    assert is_same_state(trunk, network.blocks[0].state_dict())
    assert not is_same_state(tail, network.copy_tail_state())
    expected = predict(network, LOADER, VALIDATION)[1]
    np.testing.assert_allclose(predict(network, cache, VALIDATION)[1], expected, atol=1e-2)
    assert not np.array_equal(predict(network, cache, VALIDATION, view=1)[1], expected)


def test_caching_loader_resumes_after_interrupt(tmp_path):
    network = create_network(trainable=0)
    calls = []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 9:
            raise KeyboardInterrupt

    uninterrupted = CachingLoader([network], IMAGES, LOADER.augmentation, 2, 0)
    network.blocks[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        CachingLoader([network], IMAGES, LOADER.augmentation, 2, 0, tmp_path)
    resumed = CachingLoader([network], IMAGES, LOADER.augmentation, 2, 0, tmp_path)
    assert len(calls) == 12 + 3  # the batches, the interrupted one, and two shape probes
    rows = np.arange(len(IMAGES))
    assert torch.equal(
        *(cache.load_batch([network], rows, 1)[0].maps for cache in (uninterrupted, resumed))
    )


def test_fit_reports_divergence():
    schedule = Schedule((Phase(5, 1e30),), optimizer="sgd")
    with pytest.raises(UsageError, match="lower the learning rate"):
        fit([create_network()], LOADER, LABELS, TRAIN, schedule)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_matches_torchvision(gamma):
    log_odds = torch.linspace(-6, 6, 20)
    labels = torch.arange(20) % 2
    logits = torch.stack([torch.zeros(20), log_odds], 1)
    expected = sigmoid_focal_loss(log_odds, labels.float(), 0.25, gamma, "mean")
    torch.testing.assert_close(
        compute_focal_loss(logits, labels, gamma, torch.tensor([0.75, 0.25])), expected
    )


def test_similarity_is_mean_over_pairs():
    positive = torch.tensor([[0.0, 50.0]])
    negative = torch.tensor([[50.0, 0.0]])
    assert float(compute_similarity([positive, positive, negative])) == pytest.approx(1 / 3)
    assert float(compute_similarity([positive])) == 0


@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_is_seeded_and_differs_by_image(channels):
    torch.manual_seed(0)
    pixels = torch.randint(256, (1, 16, 20, channels), dtype=torch.uint8).repeat(4, 1, 1, 1)
    config = Augmentation(
        True, True, 15, 1, 10, 1, 0.1, 0.2, 0.2, 0.1, 0.05, blur_probability=1, erase_probability=1
    )
    torch.manual_seed(1)
    first = augment_images(pixels, config)
    torch.manual_seed(1)
    assert torch.equal(first, augment_images(pixels, config))
    assert (first.shape, first.dtype) == (pixels.shape, torch.uint8)
    assert not torch.equal(first[0], first[1])
    assert torch.equal(augment_images(pixels, Augmentation(flips=False)), pixels)
