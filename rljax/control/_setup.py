"""Making the agent that a config describes, and refusing what cannot work before any training."""

import logging

import jax
from ml_collections import ConfigDict

from rljax.config import Stage, at_least
from rljax.control._assets import Conventions
from rljax.control.agent import Agent, Replaying, first_learning_round, layers_of
from rljax.control.networks import ACTIVATIONS
from rljax.control.restarts import Restarting
from rljax.control.simulators.protocol import Simulator
from rljax.control.specs import Spec
from rljax.errors import require, unknown

log = logging.getLogger("rljax")

_KINDS_IN_WORDS = {
    "discrete": "discrete actions",
    "multi_discrete": "actions of several choices (MultiDiscrete, MultiBinary, or a Dict or Tuple)",
    "continuous": "continuous actions",
    "hybrid": "actions that mix choices and numbers",
}


def check_config(config: ConfigDict) -> None:
    at_least(config, 1, "seeds", "rollout.envs", "rollout.length", "rollout.rounds")
    at_least(config, 1, "eval.episodes", "eval.max_steps", "env.frames")
    if config.model.activation not in ACTIVATIONS:
        raise unknown("model.activation", config.model.activation, ACTIVATIONS)
    widths_are_counts = all(type(width) is int and width > 0 for width in config.model.widths)
    require(widths_are_counts, "model.widths must be positive integers.")


def make_agent(config: ConfigDict, spec: Spec) -> Agent:
    """The method, inside each of the recipe's wrappers in turn."""
    agent = Stage.of(config.recipe.agent)({"spec": spec, "model": config.model})
    for bound in config.recipe.get("wrappers", {}).values():
        wrapper = Stage.of(bound)
        agent = wrapper.fn(spec, config.model, inner=agent, **wrapper.settings)
    return agent


def check_agent(agent: Agent, simulator: Simulator, config: ConfigDict) -> None:
    """Refuses an agent that does not fit the environment, the data or the rollout's sizes."""
    agent.check(config.rollout)
    kind = agent.spec.action.kind
    for layer in layers_of(agent):
        layer._check_config(config)
        wanted = ", or ".join(_KINDS_IN_WORDS[own] for own in layer.action_kinds)
        require(
            kind in layer.action_kinds,
            f"{type(layer).__name__} needs {wanted}; {simulator.name} has {_KINDS_IN_WORDS[kind]}. "
            "PPO takes actions of every kind.",
        )
    method = layers_of(agent)[-1]
    name = type(method).__name__
    for wrapper in layers_of(agent)[:-1]:
        if isinstance(wrapper, Restarting):
            _check_restarts(wrapper, method, simulator)
        has_data = config.data.path or method.needs_data  # such a method records its own
        require(
            has_data or not wrapper.needs_data,
            f"{type(wrapper).__name__} learns from recorded episodes. Set data.path.",
        )
    reads_episodes = any(layer.needs_data for layer in layers_of(agent)) or isinstance(method, Replaying)
    require(
        reads_episodes or method.from_base() or not config.data.path,
        f"data.path is set, but {name} does not learn from recorded episodes.",
    )
    require(
        "critic" not in method.from_base() or not config.normalize.rewards,
        f"{name} takes over critics that learned offline, so the scale of rewards may not move. Turn off "
        "normalize.rewards.",
    )
    require(
        hasattr(method, "expert_share") or not config.data.expert_path,
        f"data.expert_path is set, but {name} does not tell an expert's episodes from others.",
    )
    require(
        not config.rollout.overlap or (method.online and not simulator.pure),
        "rollout.overlap is for an agent that acts in Gymnasium's or EnvPool's environments while it trains. "
        f"{name} on {simulator.name} has no work on the host to overlap.",
    )
    require(simulator.pure or jax.process_count() == 1, "Gymnasium's environments run in one process only.")


def _check_restarts(wrapper: Restarting, method: Agent, simulator: Simulator) -> None:
    purpose = f"{type(wrapper).__name__} starts training episodes from saved states"
    require(method.online, f"{purpose}, but {type(method).__name__} learns offline and plays none.")
    require(
        simulator.pure,
        f"{purpose}, but {simulator.name} runs on the host, where its state cannot be set. It needs an environment "
        "that is compiled with the agent, such as gymnax's or point_maze.",
    )


def warn_if_too_short(agent: Agent, config: ConfigDict) -> None:
    """Warns of a run that ends within a warm-up or another opening phase. That is no error: `steps` can be raised."""
    rounds = config.steps * config.rollout.rounds
    round_size = config.rollout.envs * config.rollout.length
    if rounds == 0 or not layers_of(agent)[-1].online:
        return
    if first_learning_round(agent, round_size) >= rounds:
        log.warning(
            f"This run ends after {rounds * round_size:,} environment steps, within recipe.agent.warmup, so the agent "
            "never learns. Lower that, or raise steps."
        )
    for layer in layers_of(agent):
        for warning in layer._length_warnings(rounds, rounds * round_size):
            log.warning(warning)


def log_observations(agent: Agent, simulator: Simulator, conventions: Conventions, normalized: bool) -> None:
    """Says how the arrays of an observation are read, where the user might expect otherwise."""
    for path, array in jax.tree.leaves_with_path(agent.spec.observation):
        if len(array.shape) > 1:
            how = "an image, so it goes through convolutions" if array.image_axes else "no image, so it is flattened"
            log.info(f"The observation{jax.tree_util.keystr(path)}, of shape {array.shape}, counts as {how}.")
    if simulator.encoder.has_other_bytes() and not (normalized or conventions.pixels.divides_bytes):
        log.info(
            f"The observations of {simulator.name} have bytes that are not images, so those are not divided by 255. "
            "If they are large, as Atari's RAM is, set normalize.observations."
        )
