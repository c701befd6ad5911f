"""The training loop."""

import hashlib
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, optim
from torch.optim import lr_scheduler
from tqdm import tqdm

from bcsdk.errors import UsageError
from bcsdk.system.files import atomic_write
from bcsdk_export.networks.device import (
    enable_autocast,
    get_autocast_dtype,
    get_training_device,
    move_to_device,
)
from bcsdk_export.networks.loaders import BatchLoader, RowIndices, split_into_batches
from bcsdk_export.networks.losses import compute_focal_loss, compute_similarity
from bcsdk_export.networks.network import ImageClassifier
from bcsdk_export.networks.schedule import Phase, Schedule

_WARMUP_FRACTION = 0.05  # of the steps of a one-cycle phase


@dataclass
class LossHistory:
    """The loss of each epoch.

    With a validation set, the final weights are those of `best_epoch`; 0 is the initial weights.
    """

    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    best_epoch: int = 0


def fit(
    networks: Sequence[ImageClassifier],
    loader: BatchLoader,
    labels: NDArray[np.integer],
    rows: RowIndices,
    schedule: Schedule,
    *,
    validation: RowIndices | None = None,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> LossHistory:
    """Train the networks' tails jointly, in place, on `rows` of `loader` and `labels`.

    `checkpoint` is written after each epoch and is not deleted. An identical call resumes from it
    and gives the weights of an uninterrupted run. A call with other settings or rows ignores it.
    """
    trainer = _Trainer(networks, loader, labels, rows, validation, schedule, seed)
    if checkpoint and checkpoint.exists():
        trainer.restore_state(torch.load(checkpoint, map_location="cpu", weights_only=True))
    total = sum(phase.epochs for phase in schedule.phases) * trainer.steps_per_epoch
    initial = len(trainer.history.training) * trainer.steps_per_epoch
    with tqdm(total=total, initial=initial, desc="training", leave=False, disable=None) as bar:
        while trainer.phase_index < len(schedule.phases):
            trainer.run_epoch(bar)
            if checkpoint:
                # Buffered: on a full disk, PyTorch's writer raises RuntimeError, not OSError.
                torch.save(trainer.get_state(), buffer := io.BytesIO())
                with atomic_write(checkpoint) as file:
                    file.write(buffer.getbuffer())
    for network in networks:
        network.eval()
    return trainer.history


class _Trainer:
    """The state that one call of `fit` carries between epochs."""

    def __init__(
        self,
        networks: Sequence[ImageClassifier],
        loader: BatchLoader,
        labels: NDArray[np.integer],
        rows: RowIndices,
        validation: RowIndices | None,
        schedule: Schedule,
        seed: int,
    ) -> None:
        self.networks = [move_to_device(network) for network in networks]
        self.loader = loader
        self.rows = rows
        self.schedule = schedule
        self.seed = seed
        self.validation = rows[:0] if validation is None else validation
        self.labels = torch.tensor(labels, dtype=torch.int64, device=get_training_device())
        counts = torch.bincount(self.labels[rows], minlength=networks[0].class_count)
        weights = len(rows) / (len(counts) * counts.clamp_min(1))
        self.class_weights = weights if schedule.balanced else torch.ones_like(weights)
        # Batches have equal sizes, because batch norm cannot train on a last batch of one row.
        batch_count = math.ceil(len(rows) / schedule.batch_size)
        self.steps_per_epoch = max(min(batch_count, len(rows) // 2), 1)
        self.history = LossHistory()
        self.best_tails = self._copy_tails()
        self.best_loss = self._compute_validation_loss()

        digest = hashlib.sha256(msgspec.json.encode([schedule, seed, len(rows)]))
        for array in (rows, self.validation, labels):
            digest.update(array.tobytes())
        shapes = [[(name, value.shape) for name, value in tail.items()] for tail in self.best_tails]
        digest.update(repr([shapes, [network.head for network in networks]]).encode())
        self.fingerprint = digest.hexdigest()
        self._start_phase(0)

    def _start_phase(self, index: int) -> None:
        """Start a phase from the best weights so far. An `index` past the last ends training."""
        self.phase_index = index
        self.phase_epochs = self.epochs_since_best = 0
        if len(self.validation):
            self._load_tails(self.best_tails)
        self.components: list[Any] = []  # those with a state_dict
        if index == len(self.schedule.phases):
            return
        phase = self.schedule.phases[index]
        self.optimizer = _create_optimizer(self.networks, self.schedule, phase)
        self.scheduler = _create_scheduler(
            self.optimizer, self.schedule, phase.epochs * self.steps_per_epoch
        )
        self.scaler = torch.amp.GradScaler(
            get_training_device().type, enabled=get_autocast_dtype() is torch.float16
        )
        self.components = [self.optimizer, self.scheduler, self.scaler]

    def run_epoch(self, bar: tqdm[Any]) -> None:
        """Train for one epoch, and start the next phase if this one has ended."""
        # Seeding each epoch gives a resumed run the random numbers of an uninterrupted one.
        generator = np.random.default_rng([self.seed, len(self.history.training)])
        torch.manual_seed(generator.integers(2**62))
        for network in self.networks:
            network.train()
        losses = []
        for rows in np.array_split(generator.permutation(self.rows), self.steps_per_epoch):
            losses.append(self._run_step(rows))
            bar.update()
        loss = float(torch.stack(losses).mean())
        if not math.isfinite(loss):
            raise UsageError(f"training diverged (the loss is {loss}); lower the learning rate")
        self.history.training.append(loss)
        self.phase_epochs += 1

        if len(self.validation):
            loss = self._compute_validation_loss()
            self.history.validation.append(loss)
            self.epochs_since_best += 1
            if loss < self.best_loss:
                self.best_tails = self._copy_tails()
                self.best_loss = loss
                self.epochs_since_best = 0
                self.history.best_epoch = len(self.history.training)
        bar.set_postfix(loss=f"{loss:.3f}")
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(loss)
        elif self.schedule.decay != "one_cycle":
            self.scheduler.step()
        stops_early = 0 < self.epochs_since_best == self.schedule.early_stopping_epochs
        if stops_early or self.phase_epochs == self.schedule.phases[self.phase_index].epochs:
            self._start_phase(self.phase_index + 1)

    def _run_step(self, rows: RowIndices) -> Tensor:
        schedule = self.schedule
        logits = self._compute_logits(rows, None)
        loss = self._compute_loss(logits, rows)
        objective = loss + schedule.diversity * compute_similarity(logits)
        for network in self.networks if schedule.output_l2 else ():
            objective = objective + schedule.output_l2 * network.head.linear.weight.square().sum()
        self.optimizer.zero_grad()
        torch.autograd.backward(self.scaler.scale(objective))
        if schedule.clip_norm:
            self.scaler.unscale_(self.optimizer)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, schedule.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if schedule.decay == "one_cycle":
            self.scheduler.step()
        return loss.detach()

    def _compute_logits(self, rows: RowIndices, view: int | None) -> list[Tensor]:
        pairs = zip(self.networks, self.loader.load_batch(self.networks, rows, view), strict=True)
        with enable_autocast():
            return [network.run_tail(activations)[0] for network, activations in pairs]

    def _compute_loss(self, logits: list[Tensor], rows: RowIndices) -> Tensor:
        """Sum over members, so that each gets the gradient that it would get alone."""
        arguments = self.labels[rows], self.schedule.focal_gamma, self.class_weights
        return torch.stack([compute_focal_loss(member, *arguments) for member in logits]).sum()

    @torch.no_grad()
    def _compute_validation_loss(self) -> float:
        for network in self.networks:
            network.eval()
        return sum(
            float(self._compute_loss(self._compute_logits(rows, 0), rows))
            * len(rows)
            / len(self.validation)
            for rows in split_into_batches(self.validation)
        )

    def _copy_tails(self) -> list[dict[str, Tensor]]:
        return [network.copy_tail_state() for network in self.networks]

    def _load_tails(self, tails: list[dict[str, Tensor]]) -> None:
        for network, tail in zip(self.networks, tails, strict=True):
            network.load_tail_state(tail)

    def get_state(self) -> dict[str, Any]:
        """Return the content of a checkpoint."""
        return {
            "fingerprint": self.fingerprint,
            "phase_index": self.phase_index,
            "progress": (self.phase_epochs, self.epochs_since_best, self.best_loss),
            "history": vars(self.history),
            "tails": self._copy_tails(),
            "best_tails": self.best_tails if self.components else [],
            "components": [component.state_dict() for component in self.components],
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """Resume from `state`, unless it is from a run with other settings or rows."""
        if state["fingerprint"] != self.fingerprint:
            return
        self._start_phase(state["phase_index"])
        self.phase_epochs, self.epochs_since_best, self.best_loss = state["progress"]
        self.history = LossHistory(**state["history"])
        self.best_tails = state["best_tails"]
        self._load_tails(state["tails"])
        for component, component_state in zip(self.components, state["components"], strict=True):
            component.load_state_dict(component_state)


def _create_optimizer(
    networks: Sequence[ImageClassifier], schedule: Schedule, phase: Phase
) -> optim.Optimizer:
    groups = []
    scales = phase.early_scale, phase.late_scale, 1.0
    for network in networks:
        for parameters, scale in zip(network.get_parameter_groups(), scales, strict=True):
            for parameter in parameters:
                parameter.requires_grad_(scale > 0)
            if parameters and scale > 0:
                groups.append({"params": parameters, "lr": scale * phase.learning_rate})
    if schedule.optimizer == "sgd":
        return optim.SGD(groups, momentum=schedule.momentum, weight_decay=schedule.weight_decay)
    optimizer_type = optim.AdamW if schedule.optimizer == "adamw" else optim.Adam
    return optimizer_type(
        groups, betas=(schedule.momentum, 0.999), weight_decay=schedule.weight_decay, fused=True
    )


def _create_scheduler(
    optimizer: optim.Optimizer, schedule: Schedule, step_count: int
) -> lr_scheduler.LRScheduler:
    if schedule.decay == "one_cycle":
        warmup_step_count = math.ceil(_WARMUP_FRACTION * step_count)

        def compute_factor(step: int) -> float:
            warmup = min((step + 1) / warmup_step_count, 1)
            return warmup * (1 + math.cos(math.pi * step / step_count)) / 2

        return lr_scheduler.LambdaLR(optimizer, compute_factor)
    if schedule.decay == "cosine":
        return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, schedule.decay_epochs)
    if schedule.decay == "plateau":
        # PyTorch reduces the rate after `patience + 1` epochs without improvement.
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=schedule.decay_epochs - 1)
    return lr_scheduler.ConstantLR(optimizer, factor=1.0)
