"""Reward models: a head on the decoder, which scores a whole text at its last token."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import bind, use
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.errors import require
from rljax.learners import term
from rljax.losses.preference import lead, logistic
from rljax.recipes._arrays import mean_where
from rljax.recipes._offline import offline, on_pairs, run_of
from rljax.recipes._online import critic
from rljax.types import Rollouts


def bradley_terry() -> ConfigDict:
    """The logistic loss on the lead in score, less any margin. `centring` keeps the scores around zero."""
    return offline(scorer=True, losses=dict(ranking=on_pairs(score_lead)), score=final_score)


def trained_reward_model(
    config: ConfigDict, *, path: str = "", steps: int = 0, learning_rate: float = 0.0, prompts: int = 0
) -> ConfigDict:
    """For `config.needs`: the reward model at `path`, or else `bradley_terry`'s on the same data. 0 inherits."""
    recipe = bradley_terry()
    recipe.losses.ranking.centring = 0.01
    return run_of(config, recipe, steps, learning_rate, prompts)


def final_score(scores: Array, mask: Array) -> Array:
    return (jnp.where(mask, scores, 0.0) * advantages.token_rewards(1.0, mask)).sum(-1)


def score_lead(scores: Array, mask: Array, margin: Array, *, least: float = 0.0, centring: float = 0.0) -> Array:
    """The margin is `least` plus the data's column `margin`."""
    final = final_score(scores, mask)
    return logistic(lead(final) - margin[..., 0] - least) + centring * jnp.square(final.sum(-1))


def crm() -> ConfigDict:
    """Two reward models, each trained on the pairs of a batch that the other finds easiest. The first is the result.

    It follows the paper's description only. Our own choices: the second's head starts at zero, and each epoch after
    the first goes from the largest sum of their margins to the smallest.
    """
    return offline(
        kind="pairs",
        scorer=True,
        collect=easiest_first,
        derive={"for_first,for_second": chosen_by_the_other},
        losses=dict(
            first=term(score_lead, pairwise=True, weights=bind(among, chosen=use("for_first"))),
            second=term(score_lead, pairwise=True, weights=bind(among, chosen=use("for_second")), scores=use("values")),
        ),
        score=final_score,
        critic=critic(separate=True),
    )


def easiest_first(
    batch_of: Callable[..., Rollouts],
    examples: Sequence[Example],
    all_examples: Sequence[Example],
    outputs: Any,
    cursor: int,
    memory: dict[str, Any],
) -> Rollouts:
    size = len(examples)
    count = len(all_examples)
    chosen = []
    for position, example in enumerate(examples, cursor):
        if position and position % count == 0:
            margins = []
            for start in range(0, count, size):
                batch = batch_of(all_examples[start : start + size])
                found = outputs(batch, {"values"})
                margins += lead(final_score(found["scores"] + found["values"], batch.mask)).tolist()  # type: ignore[arg-type]
            memory["order"] = np.argsort(np.negative(margins), kind="stable")
        chosen.append(all_examples[memory["order"][position % count]] if "order" in memory else example)
    return batch_of(chosen)


def chosen_by_the_other(scores: Array, values: Array, mask: Array, *, noise: float = 0.2) -> tuple[Array, Array]:
    """`noise` is the share of preferences that are taken to be wrong."""
    require(0 <= noise < 1, f"The share of wrong preferences must be from 0 to below 1, not {noise}.")
    kept = math.ceil(round((1 - noise) * len(mask), 6))
    first, second = ((-lead(final_score(x, mask))).argsort().argsort() < kept for x in (scores, values))
    return second, first


def among(mask: Array, chosen: Array) -> Array:
    return losses.prompt_mean(mask & chosen[:, None, None])


def vpl() -> ConfigDict:
    """A reward that depends on the `user`, through a latent variable inferred from that user's other preferences.

    The authors embed texts with a frozen model; here it is trained too. The model is of no use without a user's
    context, so it is evaluated, but cannot be exported or give rewards to another run.
    """
    terms = dict(elbo=term(variational, weights=losses.pair_mean))
    return offline(
        kind="pairs", scorer=True, arrange=with_context, head=latent_head, losses=terms, score=personal_score
    )


def with_context(rows: list[Row], train: list[Row], rng: np.random.Generator, *, pairs: int = 4) -> list[Row]:
    """Each pair, followed by other training pairs of its user. Each response then includes its own prompt."""
    require(
        all("user" in row for row in rows), "This method needs the column 'user', to tell whose each preference is."
    )
    by_user = collections.defaultdict(list)
    result = []
    for row in train:
        by_user[str(row["user"])].append(row)
    for row in rows:
        own = by_user[str(row["user"])]
        drawn = [own[i] for i in rng.choice(len(own), min(pairs + 1, len(own)), replace=False)]
        if context := [other for other in drawn if other is not row][:pairs]:
            texts = [x["prompt"] + response for x in (row, *context) for response in x["responses"]]
            result.append(row | {"prompt": texts[0][:0], "responses": texts, "scores": [0.0] * len(texts)})
    return result


def latent_head(width: int, rng: np.random.Generator, *, size: int = 512) -> dict[str, np.ndarray]:
    inputs = dict(pair=2 * width, reward=width + size) | dict.fromkeys(("mixed", "q", "k", "v", "mean", "logvar"), size)
    head = {name: rng.standard_normal((n, size)) / math.sqrt(n) for name, n in inputs.items()}
    return head | {"out": rng.standard_normal(size) / size}


def _posterior(embeddings: Array, valid: Array, head: dict[str, Array]) -> tuple[Array, Array]:
    context = embeddings[:, 2:].reshape(len(embeddings), -1, 2 * embeddings.shape[-1])
    real = valid[:, 2::2, None]
    x = jax.nn.leaky_relu(context @ head["pair"], 0.2) @ head["mixed"]
    scores = (x @ head["q"]) @ (x @ head["k"]).swapaxes(1, 2) / math.sqrt(x.shape[-1])
    x = jax.nn.softmax(jnp.where(real.swapaxes(1, 2), scores, -1e30)) @ (x @ head["v"])
    pooled = mean_where(x, real, 1)
    return jnp.clip(pooled @ head["mean"], -1, 1), jnp.clip(pooled @ head["logvar"], -1, 1)


def _rewards(embeddings: Array, z: Array, head: dict[str, Array]) -> Array:
    both = jnp.concatenate([embeddings, z[:, None].repeat(embeddings.shape[1], 1)], -1)
    return jax.nn.leaky_relu(both @ head["reward"], 0.2) @ head["out"]


def _embeddings(hidden: Array, mask: Array) -> Array:
    return jnp.einsum("pgtw,pgt->pgw", hidden, advantages.token_rewards(1.0, mask))


def variational(
    hidden: Array,
    mask: Array,
    head: Any,
    key: Array,
    task_ids: Array,
    step: Array,
    *,
    kl: float = 1e-4,
    cycle: int = 10000,
) -> Array:
    embeddings = _embeddings(hidden, mask)
    mean, logvar = _posterior(embeddings, mask.any(-1), head)
    noise = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), mean.shape[1:]))(task_ids[:, 0])
    z = mean + jnp.exp(logvar / 2) * noise
    z *= jax.lax.rsqrt(jnp.square(z).mean(-1, keepdims=True))
    annealed = 0.1 + 0.9 * (1 - jnp.cos(jnp.pi * ((step - 1) % cycle) / cycle)) / 2
    divergence = (jnp.square(mean) + jnp.expm1(logvar) - logvar).sum(-1) / 2
    return logistic(lead(_rewards(embeddings[:, :2], z, head))) + kl * annealed * divergence


def personal_score(hidden: Array, mask: Array, head: Any) -> Array:
    embeddings = _embeddings(hidden, mask)
    return _rewards(embeddings, _posterior(embeddings, mask.any(-1), head)[0], head)
