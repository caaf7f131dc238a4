"""A replacement for `transformers.Trainer` that compiles the model. Importing this package imports transformers."""

from meshwright.transformers.trainer import Trainer

__all__ = ["Trainer"]
