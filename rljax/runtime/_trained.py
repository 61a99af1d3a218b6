"""Using what a run has left in its workdir."""

from typing import Any

from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.config import node
from rljax.learners._policy import Policy
from rljax.models import Decoder, _weights
from rljax.runtime._checkpoints import Checkpoints
from rljax.runtime._process import prepare_process
from rljax.runtime._workdir import Workdir


def load_model(workdir: epath.PathLike, mesh: Mesh | None = None) -> tuple[Decoder, Any]:
    """The model of a run's latest checkpoint, and its tokenizer. It needs neither the experiment nor the first model."""
    run = Workdir(workdir)
    config = node(**run.header()["config"]["model"])
    checkpoints = Checkpoints(run.path)
    step = checkpoints.latest()
    with run.assets() as assets:
        policy = Policy.of(config, assets)
    params, frozen = policy.split(_weights.layout(policy.model, mesh or meshes.single()))
    state = checkpoints.restore(step, {"params": params, "frozen": {"weights": frozen}})
    return policy.holding(state["params"], state["frozen"]["weights"]), policy.tokenizer


def evaluate(config: ConfigDict, workdir: epath.PathLike) -> dict[str, float]:
    """Evaluates a run's latest checkpoint as `config` says. The result has "score" and "step"."""
    prepare_process(config)
    run = Workdir(workdir)
    run.header()
    checkpoints = Checkpoints(run.path)
    step = checkpoints.latest()
    with run.assets() as assets:
        learner = config.recipe.learner(config, assets)
    like = learner.abstract_state()
    del like["optimizer"], like["frozen"]["reference"]
    return learner.evaluate(checkpoints.restore(step, like), step).metrics | {"step": step}
