"""Checking and logging the losses of many steps at once, so that no step waits for the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from fsdet.engine.events import EventWriter
from fsdet.engine.runtime import Runtime
from fsdet.utils.errors import UserError


class StepLosses(NamedTuple):
    """One rank's losses in one step."""

    step: int  # counted from 1
    image_names: list[str]  # [B]
    terms: list[str]  # [T]
    values: Tensor  # [B, T] on the device


class LossMonitor:
    """Buffers the losses of the stage `title`, and writes their means to `writer`."""

    def __init__(self, title: str, runtime: Runtime, writer: EventWriter) -> None:
        self.title = title
        self.runtime = runtime
        self.writer = writer
        self.pending: list[StepLosses] = []

    def add(self, losses: StepLosses) -> None:
        """Keep `losses` on the device until the next `flush`."""
        self.pending.append(losses)

    def flush(self, learning_rate: float) -> None:
        """Log the mean of all ranks' pending losses. Raises UserError if one is not finite."""
        values = torch.cat([losses.values for losses in self.pending]).cpu()
        per_step = values.split([len(losses.values) for losses in self.pending])
        on_host = [
            losses._replace(values=step_values.clone())  # a view would pickle its whole storage
            for losses, step_values in zip(self.pending, per_step, strict=True)
        ]
        self.pending = []
        all_losses = self.runtime.gather(on_host)
        values = torch.cat([losses.values for losses in all_losses])
        if not values.isfinite().all():
            raise UserError(self._describe_failure(all_losses))
        means = dict(zip(on_host[0].terms, values.mean(dim=0).tolist(), strict=True))
        self.writer.write_losses(on_host[-1].step, means, learning_rate)

    def _describe_failure(self, all_losses: list[StepLosses]) -> str:
        # After the first such step the weights are NaN, so later steps do not identify the cause.
        step = min(losses.step for losses in all_losses if not losses.values.isfinite().all())
        failures = [
            (losses.terms[term_index], losses.image_names[image_index])
            for losses in all_losses
            if losses.step == step
            for image_index, term_index in (~losses.values.isfinite()).nonzero().tolist()
        ]
        terms = ", ".join(dict.fromkeys(term for term, _ in failures))
        names = ", ".join(dict.fromkeys(name for _, name in failures))
        return (
            f"{self.title} stopped at step {step}: the loss {terms} is not finite on {names}. "
            "Lower the stage's learning_rate, or with fp16 set precision=fp32."
        )
