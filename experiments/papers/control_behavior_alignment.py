"""Behavior Alignment via Reward Function Optimization, arXiv:2310.19007."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from rljax import advantages
from rljax.claims import Arm, Beats, Claim
from rljax.control import Agent, AgentState, Experience, Net, Report, Seen, Transitions, Tree
from rljax.control.networks import Categorical
from rljax.experiments.papers.tasks import control

RANGES = (2.4, 3.5, 0.21, 3.5)  # of the cart's place and speed, and of the pole's angle and spin


class Linear(nn.Module):
    """A linear function of an observation in units of `RANGES`, which starts at 0."""

    outputs: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(obs / jnp.array(RANGES))


def harmful_reward(steps: Transitions) -> Array:
    """The designer's hint with its sign mistaken: it pays for pushing the cart away from where the pole is falling."""
    _, _, angle, spin = jnp.unstack(jnp.asarray(steps.obs), axis=-1)
    return jnp.where(steps.action == (angle + 0.1 * spin > 0), -5.0, 1.0)


def returns_to_go(rewards: Array, ended: Array, gamma: Array | float) -> Array:
    """[T, E], within the round. Unlike `truncated_gae`, it has a gradient for the rewards and the discount."""

    def add(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, has_ended = step
        total = reward + jnp.where(has_ended, 0, gamma * later)
        return total, total

    return jax.lax.scan(add, jnp.zeros_like(rewards[0]), (rewards, ended), reverse=True)[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reinforce(Agent):
    """REINFORCE with a linear policy, on the plain sum of the environment's reward and the designer's.

    Attributes:
      entropy_coef: the weight of the policy's entropy. A policy that became certain would have no gradient left.
    """

    entropy_coef: float = 0.1

    def init(self, key: Array, returns: Array) -> AgentState:
        return {"policy": Net.of(Linear(self.spec.actions), key, self.obs)}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        policy = Categorical(state["policy"](seen.obs))
        return policy.sample(key) if explore else policy.mode(), memory, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        steps = experience.fresh
        assert steps is not None
        returns = self.returns(state, steps)

        def loss(policy: Net) -> tuple[Array, Report]:
            return self.inner_loss(policy, steps, returns), {}

        policy, report = state["policy"].descend(loss, experience.optimizer)
        return state | {"policy": policy}, report

    def returns(self, state: AgentState, steps: Transitions) -> Array:
        """Those [T, E] that the policy is trained on."""
        return returns_to_go(steps.reward + harmful_reward(steps), steps.ended, self.gamma)

    def inner_loss(self, policy: Net, steps: Transitions, returns: Array) -> Array:
        entropy = Categorical(policy(steps.obs)).entropy().mean()
        return surrogate(policy, steps, returns) - self.entropy_coef * entropy


def surrogate(policy: Net, steps: Transitions, returns: Array) -> Array:
    """The loss whose gradient is REINFORCE's."""
    logprobs = Categorical(policy(steps.obs)).logprob(steps.action)
    return -(logprobs * advantages.whiten(returns, steps.valid)).mean()


class Blend(nn.Module):
    """From observations to an offset and the weights of both rewards [..., 3], and a discount. It starts as the sum."""

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Array, Array]:
        weights = Linear(3)(obs) + jnp.array([0.0, 1.0, 1.0])
        return weights, nn.sigmoid(self.param("discount", nn.initializers.constant(4.6), ()))  # 0.99


@dataclasses.dataclass(frozen=True, kw_only=True)
class BARFI(Reinforce):
    """Learns the blend and the discount, by the implicit gradient of the true return through the policy's optimum.

    Attributes:
      terms: of the Neumann series for the inverse Hessian.
      neumann_step: its step size.
      shortening: the weight of a penalty on the discount, which prefers rewards that need little foresight.
    """

    terms: int = 5
    neumann_step: float = 0.1
    shortening: float = 1e-3

    def init(self, key: Array, returns: Array) -> AgentState:
        return super().init(key, returns) | {"blend": Net.of(Blend(), key, self.obs)}

    def returns(self, state: AgentState, steps: Transitions) -> Array:
        weights, discount = state["blend"](steps.obs)
        rewards = weights[..., 0] + weights[..., 1] * steps.reward + weights[..., 2] * harmful_reward(steps)
        return returns_to_go(rewards, steps.ended, discount)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        steps = experience.fresh
        assert steps is not None
        policy = state["policy"]

        def inner_gradient(params: Any, returns: Array) -> Tree:
            return jax.grad(self.inner_loss)(Net(policy.module, params), steps, returns).params

        true_returns = returns_to_go(steps.reward, steps.ended, self.gamma)
        outer_gradient = jax.grad(surrogate)(policy.frozen(), steps, true_returns).params
        returns = self.returns(state, steps)
        _, times_hessian = jax.linearize(lambda params: inner_gradient(params, returns), policy.params)

        def refine(_: Array, solution: Tree) -> Tree:  # towards the inverse Hessian times `outer_gradient`
            residual = optax.tree.sub(outer_gradient, times_hessian(solution))
            return optax.tree.add_scale(solution, self.neumann_step, residual)

        solution = jax.lax.fori_loop(0, self.terms, refine, optax.tree.zeros_like(outer_gradient))

        def outer_loss(blend: Net) -> tuple[Array, Report]:
            gradient = inner_gradient(policy.params, self.returns({"blend": blend}, steps))
            weights, discount = blend(steps.obs)
            report = {"hint_weight": weights[..., 2].mean(), "discount": discount}
            return -optax.tree.vdot(solution, gradient) + self.shortening * discount, report

        blend, outer_report = state["blend"].descend(outer_loss, experience.optimizer)
        state, report = super().learn(state | {"blend": blend}, experience, key)
        return state, outer_report | report


SETTINGS = {
    "env.name": "CartPole-v1",
    "eval.episodes": 32,
    "normalize.observations": False,
    "normalize.rewards": False,
    "optimizer.learning_rate": 0.1,
    "optimizer.clip_norm": 0.0,
    **control.rollout(rounds=20, envs=16, length=100),
}

CLAIM = Claim(
    paper="Behavior alignment rewards",
    statement=(
        "An outer loop that learns how to blend a designer's reward with the true reward recovers from a harmful "
        "reward, which ruins an agent that simply adds it."
    ),
    task="CartPole, with an extra reward of 1 for each push that lets the pole fall, and -5 for the opposite push.",
    arms=[
        Arm("BARFI", control.config("ppo", SETTINGS, agent=BARFI)),
        Arm("Adding the rewards", control.config("ppo", SETTINGS, agent=Reinforce)),
    ],
    figure="Steps for which the pole stays up, out of 500",
    rule=Beats(100.0),
    shows=["train/reward/mean"],
    versions=3,
    note=(
        "Both loops take one step on each round's own episodes, with whitened returns and linear features. The authors "
        "replay old episodes, and use Fourier features. Their blend starts at random, and this one starts as the "
        "harmful sum. Helpful rewards and potential shaping are not tested."
    ),
)
