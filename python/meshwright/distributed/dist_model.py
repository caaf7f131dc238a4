"""Implements `to_static` and `DistModel`, which run an annotated layer through a `Trainer`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch

from meshwright.command_inputs import JsonArgument, read_json_argument
from meshwright.distributed.batch_layout import BatchLayout
from meshwright.distributed.dataloader import ShardDataloader
from meshwright.distributed.loss_module import LossFunction, create_loss_module, restore_result
from meshwright.distributed.program import Program, build_rank_program
from meshwright.distributed.state import FlatState
from meshwright.errors import InputError
from meshwright.importer import import_model
from meshwright.local_batches import BatchGatherer
from meshwright.optimizers import Optimizers
from meshwright.planning import Report, explain
from meshwright.strategies import complete_strategy, format_update_functions
from meshwright.trainer import Trainer, compile
from meshwright.verification import Verification, verify

Mode = Literal["train", "eval", "predict"]


class DistModel:
    """A compiled layer, created by `to_static`. A call trains, evaluates or predicts, depending on the mode."""

    def __init__(
        self,
        layer: torch.nn.Module,
        loader: Iterable[Any],
        loss: LossFunction | None = None,
        optimizer: Optimizers | None = None,
        strategy: JsonArgument = None,
        *,
        device: Literal["cpu", "cuda"] = "cpu",
        load: str | os.PathLike[str] | None = None,
        timeout: float = 300,
    ):
        if not isinstance(layer, torch.nn.Module):
            raise InputError(f"layer is a {type(layer).__name__}; expected a torch.nn.Module")
        if loss is not None and not callable(loss):
            raise InputError(f"loss is a {type(loss).__name__}; expected a function, a module or None")
        settings = read_json_argument("strategy", strategy)
        self._has_optimizer = optimizer is not None or "optimizer" in settings
        self._has_loss = loss is not None or self._has_optimizer
        self._mode: Mode = "train" if self._has_optimizer else "eval" if self._has_loss else "predict"
        example = _read_first_batch(loader)
        self._layout = BatchLayout(layer, example, has_loss=loss is not None)
        self._example = self._layout.bind_arguments([example], {}, requires_labels=True)
        self._module = create_loss_module(layer, self._layout, loss, returns_own_loss=self._has_loss)
        self._optimizer = optimizer
        self._device, self._load, self._timeout = device, load, timeout
        local_batch = loader.local_batch if isinstance(loader, ShardDataloader) else False
        #: The underlying trainer, for checkpoints and metrics. Its batches are mappings from input names to tensors.
        self.trainer: Trainer = compile(
            self._module,
            self._example,
            settings,
            optimizer=optimizer,
            device=device,
            load=load,
            timeout=timeout,
            local_batch=local_batch,
        )
        if local_batch:
            self._example = dict(BatchGatherer(self._module, self._example, local_batch, timeout).global_example)
        self._strategy = self.trainer.strategy
        self._state = FlatState(self.trainer, self._module, optimizer)

    @property
    def mode(self) -> Mode:
        return self._mode

    def train(self) -> None:
        """Makes each call run a training step and return its loss."""
        self._mode = self._check_mode("train")

    def eval(self) -> None:
        """Makes each call return the loss of the layer in `eval()` mode, without an update."""
        self._mode = self._check_mode("eval")

    def predict(self) -> None:
        """Makes each call return the result of the layer in `eval()` mode. Labels may be omitted."""
        self._mode = "predict"

    def __call__(self, /, *arguments: Any, **keyword_arguments: Any) -> Any:
        """Runs one batch, given as its elements or as the loader yields it. A loss is a tensor without dimensions."""
        batch = self._layout.bind_arguments(arguments, keyword_arguments, requires_labels=self._mode != "predict")
        if self._mode == "predict":
            return restore_result(self.trainer.predict(batch))
        loss = self.trainer.step(batch).loss if self._mode == "train" else self.trainer.evaluate(batch)
        return torch.tensor(loss, dtype=torch.float32, device="cpu")

    def state_dict(self, mode: Literal["all", "param", "opt"] = "all") -> dict[str, Any]:
        """Returns the unsharded weights ("param"), optimizer state ("opt"), or both.

        A weight has its name in the layer, and an optimizer state has a name such as "linear.weight.exp_avg".
        """
        if mode not in ("all", "param", "opt"):
            raise InputError(f'mode is {mode!r}; expected "all", "param" or "opt"')
        state = {} if mode == "opt" else self.trainer.state_dict()
        return state if mode == "param" else state | self._state.read_optimizer_state()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the entries of `state_dict()` that `state_dict` contains. They may come from any strategy."""
        self._state.write_entries(state_dict)

    def explain(self, cluster: JsonArgument = None) -> Report:
        """Calls `meshwright.explain` for the training step on the loader's first batch."""
        return explain(
            self._module, self._example, self._strategy, cluster=cluster, optimizer=self._optimizer, device=self._device
        )

    def verify(self, steps: int = 3) -> Verification | None:
        """Calls `meshwright.verify` on the loader's first batch, starting from the layer's weights or from `load`."""
        return verify(
            self._module,
            self._example,
            self._strategy,
            optimizer=self._optimizer,
            steps=steps,
            device=self._device,
            load=self._load,
            timeout=self._timeout,
        )

    def dist_main_program(self, mode: Mode | None = None, *, rank: int | None = None) -> Program:
        """Returns the ops that `rank`, by default this process's, runs in `mode` on the loader's first batch."""
        mode = self._check_mode(mode or self._mode)
        rank = self.trainer.rank if rank is None else rank
        if type(rank) is not int or rank < 0:
            raise InputError(f"rank is {rank!r}; expected a non-negative integer")
        omitted_names = self._layout.optional_names if mode == "predict" else []
        imported = import_model(self._module, self._example, supplies_weights=True, omitted_arguments=omitted_names)
        model = imported.get_model(evaluates=mode != "train")
        optimizer = self._optimizer if mode == "train" else None
        strategy = complete_strategy(self._strategy, self._module, imported, optimizer)
        text = model.text + format_update_functions(self._module, optimizer)
        return build_rank_program(text, strategy, rank, evaluate=mode != "train")

    def _check_mode(self, mode: Mode) -> Mode:
        if mode not in ("train", "eval", "predict"):
            raise InputError(f'mode is {mode!r}; expected "train", "eval" or "predict"')
        if (mode == "train" and not self._has_optimizer) or (mode == "eval" and not self._has_loss):
            argument = "an optimizer" if mode == "train" else "a loss"
            raise InputError(f'mode "{mode}" needs {argument}; pass one to to_static')
        return mode


def to_static(
    layer: torch.nn.Module,
    loader: Iterable[Any],
    loss: LossFunction | None = None,
    optimizer: Optimizers | None = None,
    strategy: JsonArgument = None,
    *,
    device: Literal["cpu", "cuda"] = "cpu",
    load: str | os.PathLike[str] | None = None,
    timeout: float = 300,
) -> DistModel:
    """Compiles `loss(layer(*inputs), *labels)` for batches like the first one of `loader`, and starts its ranks.

    With an optimizer but no `loss`, `layer` returns the loss itself. The other arguments are those of
    `meshwright.compile`. Training updates a copy of the layer's weights.
    """
    return DistModel(layer, loader, loss, optimizer, strategy, device=device, load=load, timeout=timeout)


def _read_first_batch(loader: Iterable[Any]) -> Any:
    if not isinstance(loader, Iterable) or isinstance(loader, Iterator | Mapping | torch.Tensor):
        raise InputError(
            f"loader is a {type(loader).__name__}; expected a DataLoader or a list of batches, "
            "which can be iterated more than once"
        )
    # A DataLoader draws its seed from the global generator, which would change the order of later epochs.
    with torch.random.fork_rng(devices=[]):
        for batch in loader:
            return batch
    raise InputError("loader is empty; expected at least one batch, which determines the inputs of the model")
