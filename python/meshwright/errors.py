"""The exceptions that the package raises."""


class InputError(ValueError):
    """A model, strategy, batch or file is invalid."""


class ExportError(InputError):
    """The module uses a feature that Meshwright does not support."""


class RunError(RuntimeError):
    """The run failed although its input was valid."""


class NonFiniteError(RunError):
    """A step had a non-finite loss or gradient. The trainer keeps the state from before that step."""


class SaveError(RunError):
    """A checkpoint could not be written. The previous checkpoint is intact, and the trainer stays usable."""
