"""Methods that learn from recorded episodes: by imitation, or by the value of each token."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages
from rljax.config import bind, override
from rljax.data.json_rows import Row
from rljax.errors import require
from rljax.learners import Rollout, Task, term
from rljax.learners.sources import Replayed
from rljax.models import LanguageModel
from rljax.recipes._offline import negative_logprob, run_of
from rljax.recipes._online import bound, online, with_settings
from rljax.sampling.guided import Guided, Mix
from rljax.types import Rollouts

Head = Mapping[str, Array]


def recorded(*, arrange: Any = None, derive: Mapping[str, Any] | None = None, **more: Any) -> ConfigDict:
    """A recipe that trains on recorded episodes. `arrange` chooses among the `rows`; the rest is as for `online`."""
    recipe = online(derive=derive or {}, **more)
    return with_settings(recipe, source=bind(Replayed), kind="episodes", arrange=arrange and bound(arrange))


def cloning(arrange: Any = None) -> ConfigDict:
    """Behaviour cloning, which is what `sft` means in an experiment with an environment."""
    return recorded(losses=dict(policy=term(negative_logprob, rowwise=True)), arrange=arrange)


def cloned(
    config: ConfigDict,
    *,
    path: str = "",
    steps: int = 0,
    learning_rate: float = 0.0,
    prompts: int = 0,
    episodes: int = 0,
) -> ConfigDict:
    """For `config.needs`: the model at `path`, or else behaviour cloning's. 0 inherits.

    An online run's `data.path` holds tasks, so its clone learns from the experiment's own `episodes`.
    """
    if config.recipe.kind == "prompts":
        own = dict.fromkeys(("data.path", "data.eval_path", "data.columns"), "")
        config = override(config, own | ({"data.source.episodes": episodes} if episodes else {}))
    return run_of(config, cloning(), steps, learning_rate, prompts)


def filtered_bc() -> ConfigDict:
    """Behaviour cloning on the `share` of the episodes with the highest returns."""
    return cloning(best_episodes)


def best_episodes(rows: list[Row], *, share: float = 0.1) -> list[Row]:
    require(0 < share <= 1, f"The share of episodes to keep must be above 0 and at most 1, not {share}.")
    return sorted(rows, key=lambda row: -sum(row["turn_rewards"]))[: max(math.floor(share * len(rows) + 1e-9), 1)]


def mc_returns() -> ConfigDict:
    """A Q head, as in `ilql`, learns each token's discounted return, and steers a cloned policy."""
    terms = dict(q=term(q_error, rowwise=True), cql=term(as_it_is, coef=0.01, rowwise=True))
    stages = dict(token_rewards=advantages.token_rewards, targets=returns_to_go)
    return _valued(stages, terms, dict(q=chosen_q, cql=conservatism), one_head)


def ilql() -> ConfigDict:
    """Implicit Q-learning with a token as the action. The lesser of two Q heads steers a cloned policy.

    The Q network starts from that policy, and its heads at zero, with no biases. So where returns are negative, only
    the `cql` term keeps a token that the data never has from looking best. It bootstraps at a limit.
    """
    terms = dict(q=term(q_error, rowwise=True), v=term(expectile_error, rowwise=True))
    terms["cql"] = term(as_it_is, coef=0.01, rowwise=True)
    stages = dict(token_rewards=advantages.token_rewards, targets=one_step_targets)
    readouts = dict(q=chosen_q, v=state_value, cql=conservatism)
    return _valued(stages, terms, readouts, three_heads, delay=1, delay_mix=0.005)


def _valued(stages: Any, terms: Any, readouts: Any, head: Any, **more: Any) -> ConfigDict:
    models = dict(start=cloned)
    return recorded(derive=stages, losses=terms, readouts=readouts, head=head, models=models, evaluate=steered, **more)


def one_head(width: int, vocabulary: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    return _q_heads(width, vocabulary, rng, 1)


def _q_heads(width: int, vocabulary: int, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    first = rng.standard_normal((count, width, width)) * math.sqrt(2 / width)
    return dict(q_in=first, q_tokens=np.zeros((vocabulary, count, width)))


def three_heads(width: int, vocabulary: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    v = dict(v_in=rng.standard_normal((width, width)) * math.sqrt(2 / width), v_out=np.zeros(width))
    return _q_heads(width, vocabulary, rng, 2) | v


def _features(hidden: Array, head: Head) -> Array:
    return jax.nn.relu(jnp.einsum("...w,jwu->...ju", hidden, head["q_in"]))


def every_q(hidden: Array, head: Head) -> Array:
    """[..., heads, V]."""
    return jnp.einsum("...ju,vju->...jv", _features(hidden, head), head["q_tokens"])


def least_q(hidden: Array, head: Head) -> Array:
    return every_q(hidden, head).min(-2)


def chosen_q(hidden: Array, tokens: Array, head: Head) -> Array:
    return (_features(hidden, head) * head["q_tokens"][tokens]).sum(-1)


def state_value(hidden: Array, head: Head) -> Array:
    return jax.nn.relu(hidden @ head["v_in"]) @ head["v_out"]


def conservatism(hidden: Array, tokens: Array, head: Head) -> Array:
    return (jax.nn.logsumexp(every_q(hidden, head), -1) - chosen_q(hidden, tokens, head)).sum(-1)


def returns_to_go(token_rewards: Array, mask: Array, *, gamma: float = 0.99) -> Array:
    return advantages.gae(token_rewards, jnp.zeros_like(token_rewards), mask, gamma=gamma)[1]


def one_step_targets(token_rewards: Array, v: Array, mask: Array, bootstrap: Array, *, gamma: float = 0.99) -> Array:
    return advantages.gae(token_rewards, v, mask, bootstrap, gamma=gamma, lam=0.0)[1]


def q_error(q: Array, targets: Array) -> Array:
    return 0.5 * jnp.square(q - targets[..., None]).sum(-1)


def expectile_error(v: Array, delayed_q: Array, *, tau: float = 0.7) -> Array:
    error = delayed_q.min(-1) - v
    return 0.5 * jnp.where(error < 0, 1 - tau, tau) * jnp.square(error)


def as_it_is(cql: Array) -> Array:
    return cql


def steered(
    rollout: Rollout, tasks: Sequence[Task], reference: LanguageModel, head: Head, *, beta: float = 16.0
) -> Rollouts:
    """Plays with the cloned policy's logits plus `beta` times Q."""
    return rollout(tasks, model=Guided(reference, rollout.model, Mix(1.0, beta), least_q, head))
