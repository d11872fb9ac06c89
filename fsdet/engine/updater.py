"""One update: the gradient of a global batch over micro-batches and ranks, and the step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fsdet.data.sampler import derive_seed
from fsdet.engine.checkpoint import AUXILIARY, Checkpointer
from fsdet.engine.loss_monitor import StepLosses
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import PRETRAINED_GROUP, LearningRates, TrainStage
from fsdet.utils.errors import UserError


class Updater:
    """The optimizer of `stage`, with its loss scaling and its state."""

    def __init__(self, stage: TrainStage, runtime: Runtime) -> None:
        self.stage, self.runtime = stage, runtime
        self.modules = {"weights": stage.module}  # by tensor group
        named_parameters = dict(stage.module.named_parameters())
        if stage.auxiliary is not None:
            self.modules[AUXILIARY] = stage.auxiliary.to(runtime.device)
            named_parameters |= dict(stage.auxiliary.named_parameters(f"{AUXILIARY}/"))
        trainable = {name: p for name, p in named_parameters.items() if p.requires_grad}
        if not trainable:
            raise UserError(f"{stage.solver.title} has no parameter to train. Unfreeze a module.")
        self.parameters = list(trainable.values())
        self.optimizer = _build_optimizer(self.parameters, stage)
        self.state = {
            f"{name}:{key}": value
            for name, parameter in trainable.items()
            for key, value in self.optimizer.state[parameter].items()
        }
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        if runtime.world_size > 1:
            for module in self.modules.values():
                for tensor in module.state_dict().values():
                    distributed.broadcast(tensor, src=0)

    def accumulate(self, batches: Iterable[Any], step: int) -> StepLosses:
        """Compute this rank's part of the gradient of `step`, from 0, on its micro-`batches`.

        It involves no other rank, so it can be repeated after an out-of-memory error.
        """
        for module in self.modules.values():
            module.train()
        self.optimizer.zero_grad()
        self._seed_generator(step)
        names, per_batch = [], []
        for batch in batches:
            terms = self.stage.loss(batch, step)
            losses = _stack_terms(terms, len(batch.names))
            self.scaler.scale(losses.sum() / self.stage.solver.batch_size).backward()
            names += batch.names
            per_batch.append(losses.detach())
        return StepLosses(step + 1, names, list(terms), torch.cat(per_batch))

    def _seed_generator(self, step: int) -> None:
        """Make a plugin's dropout repeat after a resume. `torch.manual_seed` is far slower."""
        device = self.runtime.device
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index or 0]
        generator.manual_seed(derive_seed(self.stage.solver.seeds.weights, step, self.runtime.rank))

    def _sum_gradients(self) -> None:
        # DistributedDataParallel reduces during the backward pass, which then cannot be retried.
        requests = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            requests.append(distributed.all_reduce(parameter.grad, async_op=True))
        for request in requests:
            request.wait()

    def step(self, rates: LearningRates) -> None:
        """Update the weights with the gradient of all ranks, at the learning `rates`."""
        if self.runtime.world_size > 1:
            self._sum_gradients()
        for group in self.optimizer.param_groups:
            rate = rates.pretrained if group["name"] == PRETRAINED_GROUP else rates.new
            group["lr"] = rate * group["rate_factor"]
        max_norm = self.stage.solver.config.clip_norm
        if max_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, max_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.stage.after_step()

    def save(self, checkpointer: Checkpointer, step: int) -> None:
        """Write the checkpoint of `step`."""
        groups = {name: module.state_dict() for name, module in self.modules.items()}
        checkpointer.save(step, self.scaler.state_dict(), **groups, optimizer=self.state)

    def restore(self, checkpointer: Checkpointer, step: int) -> None:
        """Load the checkpoint of `step`."""
        stored = checkpointer.read(step)
        for name, module in self.modules.items():
            module.load_state_dict(stored.groups.get(name, {}))
        for name, buffer in self.state.items():
            buffer.copy_(stored.groups["optimizer"][name])
        if stored.description["scaler"]:
            self.scaler.load_state_dict(stored.description["scaler"])


def _stack_terms(terms: Mapping[str, Tensor], image_count: int) -> Tensor:
    """Return [B, terms]. A scalar counts as the mean over the micro-batch."""
    columns = [loss if loss.ndim else loss.expand(image_count) for loss in terms.values()]
    for name, column in zip(terms, columns, strict=True):
        if column.ndim != 1 or len(column) != len(columns[0]):
            raise UserError(
                f"The loss {name} has the shape {list(column.shape)}. Return a scalar, or one "
                "value for each image."
            )
    return torch.stack(columns, dim=1)


def _build_optimizer(
    parameters: Sequence[nn.Parameter], stage: TrainStage
) -> torch.optim.Optimizer:
    """Create all state up front, so that it exists even if fp16 skips the first step."""
    config, remaining, groups = stage.solver.config, dict.fromkeys(parameters), []
    for name, group in stage.parameter_groups.items():
        members = [parameter for parameter in group.parameters if parameter in remaining]
        for parameter in members:
            del remaining[parameter]
        groups.append({"params": members, "name": name, "rate_factor": group.rate_factor})
    groups.append({"params": list(remaining), "name": "default", "rate_factor": 1.0})
    groups = [group | {"weight_decay": config.weight_decay} for group in groups if group["params"]]

    optimizer: torch.optim.Optimizer
    is_sgd = config.optimizer in ("sgd", "nesterov")
    if is_sgd:
        nesterov = config.optimizer == "nesterov"
        optimizer = torch.optim.SGD(groups, momentum=config.momentum, nesterov=nesterov, fused=True)
    else:
        adam_class = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
        optimizer = adam_class(groups, betas=(config.momentum, 0.999), fused=True)
    for parameter in parameters:
        if is_sgd:
            state = {"momentum_buffer": torch.zeros_like(parameter)}
        else:
            state = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state["step"] = parameter.new_zeros(())
        optimizer.state[parameter] = state
    return optimizer
