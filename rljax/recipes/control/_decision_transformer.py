"""Offline control as the modelling of sequences, on the decoder of the language models."""

import dataclasses
import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control import (
    ACTION_KINDS,
    ActionSpec,
    Agent,
    AgentState,
    Experience,
    Net,
    Replay,
    Report,
    Seen,
    Tree,
    within,
)
from rljax.control.networks import Distribution, Gaussian, LinearHead, Network, dense, over_actions
from rljax.errors import require
from rljax.losses.control import behaviour_cloning
from rljax.models import Decoder
from rljax.models.families import read_architecture
from rljax.models.weights import filled, layout, stacks

# Consecutive steps [B, K]: the scaled return "to_go", the "obs", the "action" as a vector, and the "time".
Window = dict[str, Any]

_QUANTILE = 0.8  # of the data's returns, that it aims at. The aim is a part of the checkpoint, so a run keeps its own.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecisionTransformer(Agent):
    """Chen et al. 2021, arXiv:2106.01345, with the objectives of Ghanem et al. 2023, arXiv:2308.16379.

    It reads each step's return to go, observation and action, and learns the likelihood of all three from what came
    before. With the two coefficients at 0 it has the first paper's one objective, as a likelihood rather than a squared
    error. The layers are Llama's, with no dropout, and there are no tokens for regions of actions.

    Attributes:
      state_coef: the weight of predicting observations.
      return_coef: the weight of predicting returns.
      target: the return that it acts for. By default it is the data's 0.8 quantile, since the best return is often
        a lucky one, out of reach from most starts. Episodes that tie for the worst return do not count towards that.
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
    action_kinds = ACTION_KINDS
    reads_returns: ClassVar[bool] = True  # internal: so `Hindsight`, which changes rewards, refuses it
    not_inherited = ("best",)  # it takes its aim from the new data

    def check(self, rollout: ConfigDict) -> None:
        require(self.width % (2 * self.heads) == 0, "recipe.agent.width must be a multiple of twice its heads.")

    def init(self, key: Array, returns: Array) -> AgentState:
        decoder = _abstract_decoder(self.width, self.layers, self.heads)
        encoder = Network(self.input_layer(), head=LinearHead(self.width))
        obs_size = sum(array.size for array in self.spec.arrays)
        module = TrajectoryModel(encoder, self.spec.action, obs_size, self.width, self.layers, self.heads, self.horizon)
        stacked = {_param_name(name): stack for name, stack in stacks(decoder).items()}
        net = Net.of(module, key, self._empty_window(1), stacks=stacked)
        return {"net": net, "best": returns[1], "scale": jnp.maximum(jnp.abs(returns).max(), 1e-6)}

    def with_data(self, state: AgentState, data: Replay) -> AgentState:
        returns = jnp.where(data.steps.extras["time"] == 0, data.steps.extras["to_go"], jnp.nan)
        # Where nearly all episodes fail alike, a quantile of them all would aim at failing.
        worst = jnp.nanmin(returns)
        high = jnp.nanquantile(jnp.where(returns > worst, returns, jnp.nan), _QUANTILE, method="higher")
        return state | {"best": jnp.fmax(high, worst)}

    def _empty_window(self, count: int) -> Window:
        def zeros(*shape: int) -> Array:
            return jnp.zeros((count, self.context, *shape), jnp.float32)

        obs = jax.tree.map(lambda array: zeros(*array.shape), self.spec.observation)
        return {"to_go": zeros(), "obs": obs, "action": zeros(self.spec.actions), "time": zeros()}

    def first_memory(self, count: int) -> Tree:
        return {"steps": self._empty_window(count), "to_go": jnp.zeros(count), "time": jnp.zeros(count, int)}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        last: Any = memory
        target = state["best"] if self.target == math.inf else self.target
        to_go = jnp.where(seen.first, target, last["to_go"] - seen.reward)
        time = jnp.where(seen.first, 0, last["time"] + 1)
        # The window fills from the left, so causality hides what an earlier episode has left in it. Then it slides.
        newest = jnp.arange(len(time)), jnp.minimum(time, self.context - 1)
        slide = jax.vmap(lambda steps, is_full: jnp.where(is_full, jnp.roll(steps, -1, 0), steps))
        window = jax.tree.map(lambda steps: slide(steps, time >= self.context), last["steps"])
        now = {"to_go": to_go / state["scale"], "obs": seen.obs, "time": time.astype(jnp.float32)}
        for name, value in now.items():
            window[name] = jax.tree.map(lambda steps, step: steps.at[newest].set(step), window[name], value)
        policy = jax.tree.map(lambda array: array[newest], state["net"](window)["action"])
        action = policy.sample(key) if explore else policy.mode()
        window["action"] = window["action"].at[newest].set(self.spec.action.as_vector(action))
        return action, {"steps": window, "to_go": to_go, "time": time}, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        batch = experience.windows(experience.data, key, self.batch, self.context)
        valid = batch.valid
        to_go = batch.extras["to_go"] / state["scale"]
        action = self.spec.action.as_vector(batch.action)
        window = {"to_go": to_go, "obs": batch.obs, "action": action, "time": batch.extras["time"]}
        flat_obs = jnp.concatenate([array.reshape(*valid.shape, -1) for array in jax.tree.leaves(batch.obs)], -1)
        next_to_go = jnp.roll(to_go, -1, 1)[..., None]
        has_next = valid[:, 1:]

        def loss(net: Net[dict[str, Distribution]]) -> tuple[Array, Report]:
            predicted = net(window)
            action_loss = behaviour_cloning(predicted["action"].logprob(batch.action)).mean(where=valid)
            state_loss = -predicted["obs"].logprob(flat_obs).mean(where=valid) / flat_obs.shape[-1]
            return_logprobs = predicted["to_go"].logprob(next_to_go)[:, :-1]
            return_loss = -return_logprobs.sum(where=has_next) / jnp.maximum(has_next.sum(), 1)
            total = action_loss + self.state_coef * state_loss + self.return_coef * return_loss
            return total, {"losses/action": action_loss, "losses/state": state_loss, "losses/return": return_loss}

        net, report = state["net"].descend(loss, experience.optimizer)
        return state | {"net": net}, report


class TrajectoryModel(nn.Module):
    """From a `Window` to the distributions of each step's observation and action, and of the next return to go.

    A step is three tokens: its return to go, its observation and its action. Each predicts the one that follows it.
    """

    encoder: Network
    action: ActionSpec
    obs_size: int
    width: int
    layers: int
    heads: int
    horizon: int

    @nn.compact
    def __call__(self, window: Window) -> dict[str, Distribution]:
        count, length = window["time"].shape
        time = nn.Embed(self.horizon, self.width)(jnp.minimum(window["time"].astype(int), self.horizon - 1))
        embedded = [
            nn.Dense(self.width)(window["to_go"][..., None]),
            self.encoder(window["obs"]),
            nn.Dense(self.width)(window["action"]),
        ]
        tokens = nn.LayerNorm()(jnp.stack(embedded, 2) + time[:, :, None]).reshape(count, 3 * length, self.width)
        positions = jnp.broadcast_to(jnp.arange(3 * length), tokens.shape[:2])
        hidden, _ = self._decoder().hidden(tokens, positions, _causal)
        options = sum(self.action.choices)
        action_outputs = dense(options + 2 * self.action.numbers, 0.01)(hidden[:, 1::3])
        numbers = Gaussian.from_outputs(action_outputs[..., options:]) if self.action.numbers else None
        return {
            "obs": Gaussian.from_outputs(dense(2 * self.obs_size, 0.01)(hidden[:, 0::3])),
            "action": over_actions(self.action, action_outputs[..., :options], numbers),
            "to_go": Gaussian.from_outputs(dense(2, 0.01)(hidden[:, 2::3])),
        }

    def _decoder(self) -> Decoder:
        """The language models' decoder, with its weights as parameters of this module."""
        decoder = _abstract_decoder(self.width, self.layers, self.heads)
        weights = {}
        for name, like in layout(decoder, None).items():
            initializer = nn.initializers.ones if "norm" in name else nn.initializers.normal(0.02)
            weights[name] = self.param(_param_name(name), initializer, like.shape)
        return filled(decoder, weights)


def _abstract_decoder(width: int, layers: int, heads: int) -> Decoder:
    """A Llama without weights. It is given embeddings, so its vocabulary is one unused token."""
    config = dict(
        model_type="llama",
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        vocab_size=1,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    return Decoder(read_architecture(config, {}), jnp.float32)


def _param_name(weight_name: str) -> str:
    return weight_name.replace("/", ".")  # a slash would nest it


def _causal(q: Array, k: Array, v: Array, window: int | None, sinks: None, cache: None) -> tuple[Array, None]:
    return jax.nn.dot_product_attention(q, k, v, scale=1.0, is_causal=True), None
