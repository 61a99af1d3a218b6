"""Reinforcement learning in JAX. Names load on first use, so that `import rljax.losses` stays light."""

import importlib
from typing import Any

from rljax import cuda

cuda.set_defaults()  # here, since a notebook may use a device before it makes a run

_SUBPACKAGES = (
    "advantages", "chat", "claims", "collection", "config", "control", "data", "diffusion", "envs", "images",
    "learners", "losses", "marks", "mesh", "models", "planning", "policies", "recipes", "reporting", "rewards",
    "runtime", "sampling", "training", "types",
)  # fmt: skip
_HOMES = {
    "UsageError": "errors",
    "bind": "config",
    "use": "config",
    "term": "training",
    "text_config": "recipes",
    "control_config": "recipes",
    "denoiser_config": "recipes",
    "evaluate": "runtime",
    "in_phases": "runtime",
    "plot": "runtime",
    "report": "reporting",
    "sample": "runtime",
    "train": "runtime",
    "Run": "runtime",
    "run_experiment": "cli",
}
__all__ = [*_SUBPACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"rljax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"rljax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rljax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
