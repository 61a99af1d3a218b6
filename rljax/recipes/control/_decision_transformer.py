"""Offline control as the modelling of sequences, on the decoder of the language models."""

import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control.agent import Agent, Net, Report, Seen, within
from rljax.control.networks.distributions import Categorical, Gaussian
from rljax.control.networks.small import MLP, dense
from rljax.control.replay import Experience
from rljax.errors import require
from rljax.models import Decoder
from rljax.models.families import read_architecture
from rljax.models.weights import filled, layout
from rljax.recipes._arrays import mean_where
from rljax.types import State


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecisionTransformer(Agent):
    """Chen et al. 2021, arXiv:2106.01345, with the objectives of Ghanem et al. 2023, arXiv:2308.16379.

    It reads each step's return to go, observation and action, and learns the likelihood of all three from what came
    before. With the two coefficients at 0 it has the first paper's one objective, as a likelihood rather than a squared
    error. The layers are Llama's, with no dropout, and there are no tokens for regions of actions.

    Attributes:
      target: the return that it acts for. By default, the best in the data.
      context: the steps that it reads.
      horizon: steps beyond this share one embedding of their time.
    """

    batch: int = within(64, 1)
    context: int = within(20, 1)
    width: int = within(128, 1)
    layers: int = within(3, 1)
    heads: int = within(1, 1)
    horizon: int = within(1000, 1)
    state_coef: float = within(0.1, 0)
    return_coef: float = within(0.1, 0)
    target: float = within(math.inf)  # any number, but not NaN

    online = False
    needs_data = True
    not_inherited = ("best",)  # it aims at the new data's

    def check(self, rollout: ConfigDict) -> None:
        require(self.width % (2 * self.heads) == 0, "recipe.agent.width must be a multiple of twice its heads.")

    def init(self, key: Array, returns: Array) -> State:
        module = Sequence(self.mlp(self.width).copy(widths=()), self.spec.actions, self.spec.discrete, *self._sizes)
        scale = jnp.maximum(jnp.abs(returns).max(), 1e-6)
        return {"net": Net.of(module, key, self.first_memory(1)["steps"]), "best": returns[1], "scale": scale}

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.layers, self.heads, self.horizon

    def first_memory(self, count: int) -> Any:
        zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
        shapes = {"to_go": (), "obs": self.spec.shape, "action": (self.spec.actions,), "time": ()}
        steps = {name: zeros((count, self.context, *shape)) for name, shape in shapes.items()}
        return {"steps": steps, "to_go": zeros(count), "time": jnp.zeros(count, int)}

    def act(self, state: State, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Array, Any, Report]:
        target = state["best"] if self.target == math.inf else self.target
        to_go = jnp.where(seen.first, target, memory["to_go"] - seen.reward)
        time = jnp.where(seen.first, 0, memory["time"] + 1)
        # The window fills from the left, so causality hides what an earlier episode has left in it.
        at = jnp.arange(len(time)), jnp.minimum(time, self.context - 1)
        slide = jax.vmap(lambda x, full: jnp.where(full, jnp.roll(x, -1, 0), x))
        steps = {name: slide(x, time >= self.context) for name, x in memory["steps"].items()}
        now = {"to_go": to_go / state["scale"], "obs": seen.obs, "time": time.astype(jnp.float32)}
        steps |= {name: steps[name].at[at].set(x) for name, x in now.items()}
        policy = jax.tree.map(lambda x: x[at], state["net"](steps)["action"])
        action = policy.sample(key) if explore else policy.mode()
        steps["action"] = steps["action"].at[at].set(self._encoded(action))
        return action, {"steps": steps, "to_go": to_go, "time": time}, {}

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        batch = experience.windows(experience.data, key, self.batch, self.context)
        to_go = batch.extras["to_go"] / state["scale"]
        valid = batch.valid
        steps = {"to_go": to_go, "obs": batch.obs, "action": self._encoded(batch.action), "time": batch.extras["time"]}

        def loss(net: Net) -> tuple[Array, Report]:
            heads = net(steps)
            flat = batch.obs.reshape(*valid.shape, -1)
            later = valid[:, 1:]
            of_returns = heads["to_go"].logprob(jnp.roll(to_go, -1, 1)[..., None])[:, :-1]
            terms = {
                "losses/action": -heads["action"].logprob(batch.action).mean(where=valid),
                "losses/state": -heads["obs"].logprob(flat).mean(where=valid) / flat.shape[-1],
                "losses/return": -mean_where(of_returns, later),
            }
            coefs = 1, self.state_coef, self.return_coef
            return jnp.stack([coef * x for coef, x in zip(coefs, terms.values(), strict=True)]).sum(), terms

        net, report = state["net"].descend(loss, experience.optimizer)
        return state | {"net": net}, report

    def _encoded(self, action: Array) -> Array:
        return jax.nn.one_hot(action, self.spec.actions) if self.spec.discrete else action.clip(-1, 1)


class Sequence(nn.Module):
    """From steps [B, K] to the distribution of each observation, each action, and each next return to go."""

    encoder: MLP
    actions: int
    discrete: bool
    layers: int
    heads: int
    horizon: int

    @nn.compact
    def __call__(self, steps: dict[str, Array]) -> dict[str, Categorical | Gaussian]:
        width = self.encoder.outputs
        (count, length) = steps["time"].shape
        time = nn.Embed(self.horizon, width)(jnp.minimum(steps["time"].astype(int), self.horizon - 1))
        parts = nn.Dense(width)(steps["to_go"][..., None]), self.encoder(steps["obs"]), nn.Dense(width)(steps["action"])
        x = nn.LayerNorm()(jnp.stack(parts, 2) + time[:, :, None]).reshape(count, 3 * length, width)
        x = self._decoder(width).hidden(x, jnp.broadcast_to(jnp.arange(3 * length), x.shape[:2]), _causal)[0]
        of_obs = x[:, 0::3]
        of_action = x[:, 1::3]
        of_return = x[:, 2::3]
        outputs = dense(self.actions * (1 if self.discrete else 2), 0.01)(of_action)
        return {
            "obs": Gaussian.of(dense(2 * math.prod(self.encoder.shape), 0.01)(of_obs)),
            "action": Categorical(outputs) if self.discrete else Gaussian.of(outputs),
            "to_go": Gaussian.of(dense(2, 0.01)(of_return)),
        }

    def _decoder(self, width: int) -> Decoder:
        sizes = dict(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=self.layers, vocab_size=1)
        sizes |= dict(num_attention_heads=self.heads, num_key_value_heads=self.heads)
        config = {"model_type": "llama", "tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0} | sizes
        decoder = Decoder(read_architecture(config, {}), jnp.float32)
        drawn = nn.initializers.normal(0.02)
        weights = {
            name: self.param(name.replace("/", "."), nn.initializers.ones if "norm" in name else drawn, like.shape)
            for name, like in layout(decoder, None).items()
        }
        return filled(decoder, weights)


def _causal(q: Array, k: Array, v: Array, window: int | None, sinks: None, cache: None) -> tuple[Array, None]:
    return jax.nn.dot_product_attention(q, k, v, scale=1.0, is_causal=True), None
