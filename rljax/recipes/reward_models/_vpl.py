"""VPL, a reward model that infers each user's tastes from that user's other preferences."""

import collections
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.data.json_rows import Row
from rljax.errors import require
from rljax.learners import term
from rljax.recipes._offline import offline

Head = Mapping[str, Array]


def vpl() -> ConfigDict:
    """VPL: a reward that depends on the column `user`, through a latent inferred from that user's other preferences.

    The authors embed texts with a frozen model; here it is trained too. The model is of no use without a user's
    context, so it is evaluated, but cannot be exported or give rewards to another run.
    """
    terms = dict(elbo=term(variational, weights=losses.pair_mean))
    return offline(
        kind="pairs", scorer=True, arrange=with_context, head=latent_head, losses=terms, score=personal_score
    )


def with_context(rows: list[Row], train: list[Row], rng: np.random.Generator, *, pairs: int = 4) -> list[Row]:
    """Follows each row's pair with up to `pairs` other training pairs of the same user, and drops a row that has none.

    Those have other prompts, so each response includes its own, and the row's prompt is empty.
    """
    require(
        all("user" in row for row in rows),
        "This method needs the column 'user', which says who expressed each preference.",
    )
    by_user = collections.defaultdict(list)
    for row in train:
        by_user[str(row["user"])].append(row)
    result = []
    for row in rows:
        same_user = by_user[str(row["user"])]
        drawn = [same_user[i] for i in rng.choice(len(same_user), min(pairs + 1, len(same_user)), replace=False)]
        context = [other for other in drawn if other is not row][:pairs]
        if context:
            texts = [pair["prompt"] + response for pair in (row, *context) for response in pair["responses"]]
            no_prompt = texts[0][:0]  # an empty text, or an empty chat
            result.append(row | {"prompt": no_prompt, "responses": texts, "scores": [0.0] * len(texts)})
    return result


def latent_head(width: int, rng: np.random.Generator, *, size: int = 512) -> dict[str, np.ndarray]:
    """The first weights of the encoder, which infers a latent of `size` numbers, and of the reward that reads it."""
    fan_ins = dict(pair=2 * width, reward=width + size, mixed=size, q=size, k=size, v=size, mean=size, logvar=size)
    head = {name: rng.standard_normal((fan_in, size)) / math.sqrt(fan_in) for name, fan_in in fan_ins.items()}
    return head | {"out": rng.standard_normal(size) / size}


def variational(
    hidden: Array,
    mask: Array,
    head: Head,
    key: Array,
    task_ids: Array,
    step: Array,
    *,
    kl: float = 1e-4,
    cycle: int = 10000,
) -> Array:
    """`losses.vpl` [P] on each group's first pair, with a latent drawn from the posterior given its other pairs."""
    embeddings = _last_hidden(hidden, mask)
    mean, logvar = _posterior(embeddings, mask.any(-1), head)

    def noise_for(task_id: Array) -> Array:  # by task, so that it does not depend on the micro-batch
        return jax.random.normal(jax.random.fold_in(key, task_id), mean.shape[1:])

    latent = mean + jnp.exp(logvar / 2) * jax.vmap(noise_for)(task_ids[:, 0])
    latent *= jax.lax.rsqrt(jnp.square(latent).mean(-1, keepdims=True))
    return losses.vpl(_rewards(embeddings[:, :2], latent, head), mean, logvar, step, kl=kl, cycle=cycle)


def personal_score(hidden: Array, mask: Array, head: Head) -> Array:
    """Each response's reward [P, G], under the mean of its user's posterior."""
    embeddings = _last_hidden(hidden, mask)
    mean, _ = _posterior(embeddings, mask.any(-1), head)
    return _rewards(embeddings, mean, head)


def _last_hidden(hidden: Array, mask: Array) -> Array:
    """Each response's embedding [P, G, W]: the hidden state after its last token."""
    return jnp.einsum("pgtw,pgt->pgw", hidden, advantages.token_rewards(1.0, mask))


def _posterior(embeddings: Array, valid: Array, head: Head) -> tuple[Array, Array]:
    """The latent's mean and log-variance [P, size], by self-attention over all of a group's pairs but the first."""
    pairs = embeddings[:, 2:].reshape(len(embeddings), -1, 2 * embeddings.shape[-1])
    valid_pairs = valid[:, 2::2, None]
    encoded = jax.nn.leaky_relu(pairs @ head["pair"], 0.2) @ head["mixed"]
    logits = (encoded @ head["q"]) @ (encoded @ head["k"]).swapaxes(1, 2) / math.sqrt(encoded.shape[-1])
    attended = jax.nn.softmax(jnp.where(valid_pairs.swapaxes(1, 2), logits, -1e30)) @ (encoded @ head["v"])
    pooled = advantages.masked_mean(attended, valid_pairs, 1)
    return jnp.clip(pooled @ head["mean"], -1, 1), jnp.clip(pooled @ head["logvar"], -1, 1)


def _rewards(embeddings: Array, latent: Array, head: Head) -> Array:
    """The reward [P, G] of each embedding [P, G, W], for a user with that latent [P, size]."""
    inputs = jnp.concatenate([embeddings, latent[:, None].repeat(embeddings.shape[1], 1)], -1)
    return jax.nn.leaky_relu(inputs @ head["reward"], 0.2) @ head["out"]
