"""Runs the compiled training step when the loop of transformers.Trainer calls `optimizer.step()`."""

from collections.abc import Mapping
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]

import meshwright
from meshwright.errors import InputError
from meshwright.transformers.compiled_model import CompiledModel


class CompiledOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Collects the batches of a step, and trains on them with the hyperparameters of `optimizer`."""

    #: Prevents `Accelerator.prepare` from wrapping this object again.
    _is_accelerate_prepared = True

    def __init__(self, optimizer: Any, compiled_model: CompiledModel):
        is_wrapped = isinstance(optimizer, AcceleratedOptimizer)
        super().__init__(optimizer.optimizer if is_wrapped else optimizer, device_placement=False)
        if hasattr(self.optimizer, "eval"):
            raise InputError(
                f"the optimizer {type(self.optimizer).__name__} has an eval method, which cannot change the weights "
                "of a compiled model; use an optimizer without modes"
            )
        self._compiled_model = compiled_model
        #: The batches of the next step, each with the factor of its loss.
        self._batches: list[tuple[Mapping[str, Any], float]] = []
        self._last_step: meshwright.Step | None = None
        #: The losses that `take_loss_sum` has not returned yet. Reading the loss of a `Step` waits for the GPU.
        self._unread_steps: list[meshwright.Step] = []
        self._loss_sum = 0.0
        self._uses_loss_scaling: bool | None = None

    def add_batch(self, batch: Mapping[str, Any], weight: float) -> None:
        self._batches.append((batch, weight))

    def step(self, closure: None = None) -> None:
        batches, self._batches = self._batches, []
        self._compiled_model.prepare_programs(batches[0][0], self.optimizer, has_loss=True)
        with self._compiled_model.use_runtime(updates_weights=True) as runtime:
            if len(batches) == 1 and batches[0][1] == 1:
                self._last_step = runtime.step(batches[0][0])
                self._unread_steps.append(self._last_step)
            else:
                for batch, weight in batches:
                    self._loss_sum += weight * runtime.accumulate_gradients(batch, weight=weight)
                self._last_step = runtime.apply_gradients()
            if self._uses_loss_scaling is None:
                self._uses_loss_scaling = runtime.strategy.get("precision") == "f16"

    @property
    def step_was_skipped(self) -> bool:
        """Whether f16 overflowed, so that the scheduler must not advance. Other precisions need not wait for that."""
        return bool(self._uses_loss_scaling and self._last_step and self._last_step.skipped)

    def read_grad_norm(self) -> float | None:
        return self._last_step.grad_norm if self._last_step else None

    def take_loss_sum(self) -> float:
        """Returns the sum of the losses of all steps since the previous call."""
        result = self._loss_sum + sum(step.loss for step in self._unread_steps)
        self._loss_sum, self._unread_steps = 0.0, []
        return result

    def release_steps(self) -> None:
        """Drops the references to the runtime, so that another compilation can free its memory."""
        self._batches, self._unread_steps, self._last_step = [], [], None

    def state_dict(self) -> Any:
        """Collective, once training has started."""
        if not self._compiled_model.has_optimizer(self.optimizer):
            return self.optimizer.state_dict()
        with self._compiled_model.use_runtime() as runtime:
            return runtime.optimizer_state_dict()
