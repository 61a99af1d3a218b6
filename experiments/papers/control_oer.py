"""OER: Offline Experience Replay for Continual Offline Reinforcement Learning, arXiv:2305.13804."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.advantages.control import td_target
from rljax.claims import Arm, Beats, Claim
from rljax.control import Agent, AgentState, Experience, Net, Report, Seen, Tree
from rljax.control.dynamics import Dynamics
from rljax.control.networks import MLP, LinearHead, Network
from rljax.experiments.papers.tasks import control
from rljax.losses.control import squared_td_error

GOALS = np.array([[0.8, 0.0], [-0.4, 0.7], [-0.4, -0.7]])
TASKS = len(GOALS)
LENGTH = 10


class Errands(control.Observed):
    """A point sees its place and which task it has, one-hot. Each step costs the distance to that task's goal."""

    steps = LENGTH
    size = 2 + TASKS

    def start(self, key: Array) -> Array:
        place_key, task_key = jax.random.split(key)
        task = jax.nn.one_hot(jax.random.randint(task_key, (), 0, TASKS), TASKS)
        return jnp.concatenate([jax.random.uniform(place_key, (2,), minval=-0.3, maxval=0.3), task])

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        place = obs[:2] + control.STRIDE * action
        return obs.at[:2].set(place), -jnp.linalg.norm(place - obs[2:] @ GOALS), jnp.array(False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distracted(control.Scripted):
    """Heads for the goal on four steps in ten, and moves at random on the others."""

    def act(self, state: AgentState, memory: Any, seen: Any, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        coin_key, noise_key, random_key = jax.random.split(key, 3)
        good = self.towards(seen.obs[:, 2:] @ GOALS - seen.obs[:, :2], noise_key, explore)
        random = jax.random.uniform(random_key, good.shape, minval=-1)
        return jnp.where(jax.random.bernoulli(coin_key, 0.4, (len(good), 1)), good, random), memory, {}


def actions_of(policy: Net, obs: Any) -> Array:
    """The actions [N, 2] of a policy that sees the place, and has a head for each task."""
    heads = jnp.tanh(policy(obs[:, :2])).reshape(len(obs), TASKS, 2)
    return jnp.einsum("nta,nt->na", heads, obs[:, 2:])


@dataclasses.dataclass(frozen=True, kw_only=True)
class OER(Agent):
    """Learns one task in each round, from that task's data and the few steps that it has kept of earlier ones.

    TD3+BC learns the task with a new actor and critic. The lasting policy clones that actor, and the kept steps.

    Attributes:
      episodes: it keeps as many steps of each task as so many episodes have.
      by_model: whether it keeps the steps nearest to its policy's rollouts in a model, or else random ones.
    """

    updates: int = 1000
    batch: int = 64
    episodes: int = 4
    by_model: bool = True
    gamma: float = 0.8

    online = False
    needs_data = True

    def init(self, key: Array, returns: Array) -> AgentState:
        module = Network(lambda place: place, MLP(tuple(self.model.widths), "relu"), LinearHead(2 * TASKS, 0.01))
        count = self.episodes * LENGTH
        kept = (jnp.zeros((TASKS, count, 2 + TASKS)), jnp.zeros((TASKS, count, 2)))
        return {"policy": Net.of(module, key, jnp.zeros((1, 2))), "kept": kept}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        return actions_of(state["policy"], seen.obs), memory, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        task = experience.round
        data: Any = experience.data
        is_of_task = data.steps.obs[..., 2 + task] == 1
        batch_key, fit_key, keep_key = jax.random.split(key, 3)
        batches = experience.sample(data, batch_key, self.updates * self.batch, weights=is_of_task)
        batches = jax.tree.map(lambda array: array.reshape(self.updates, self.batch, *array.shape[1:]), batches)
        policy, report = self.fitted(state, batches, experience, fit_key)
        if self.by_model:
            rows = self.nearest(policy, batches, is_of_task[0], experience, keep_key)
        else:
            rows = jax.random.choice(keep_key, is_of_task.size, (self.episodes * LENGTH,), p=is_of_task[0] * 1.0)
        chosen = (data.steps.obs[0, rows], data.steps.action[0, rows])
        kept = jax.tree.map(lambda old, new: old.at[task].set(new), state["kept"], chosen)
        return {"policy": policy, "kept": kept}, report

    def fitted(self, state: AgentState, batches: Any, experience: Experience, key: Array) -> tuple[Net, Report]:
        """The lasting policy after this task."""
        kept_obs, kept_action = (array.reshape(-1, array.shape[-1]) for array in state["kept"])

        def update(nets: tuple[Net, Net, Net], batch: Any) -> tuple[tuple[Net, Net, Net], Report]:
            critic, actor, policy = nets
            next_q = critic.target(batch.next_obs, jnp.tanh(actor(batch.next_obs)))[:, 0]
            targets = td_target(batch.reward, batch.extras["discount"], next_q)

            def critic_loss(critic: Net) -> tuple[Array, Report]:
                return squared_td_error(critic(batch.obs, batch.action)[:, 0], targets).mean(), {}

            def actor_loss(actor: Net) -> tuple[Array, Report]:
                action = jnp.tanh(actor(batch.obs))
                q = critic(batch.obs, action)
                weight = 2.5 / jax.lax.stop_gradient(jnp.abs(q).mean())
                return -weight * q.mean() + jnp.square(action - batch.action).mean(), {}

            def cloning_loss(policy: Net) -> tuple[Array, Report]:
                new = jnp.square(actions_of(policy, batch.obs) - jnp.tanh(actor(batch.obs))).mean()
                # The rows of tasks to come are zeros, which choose no head, and so add nothing.
                return new + TASKS * jnp.square(actions_of(policy, kept_obs) - kept_action).mean(), {}

            next_critic, _ = critic.descend(critic_loss, experience.optimizer)
            next_actor, _ = actor.descend(actor_loss, experience.optimizer)
            policy, report = policy.descend(cloning_loss, experience.optimizer)
            return (next_critic.followed(0.05), next_actor, policy), report

        critic_key, actor_key = jax.random.split(key)
        critic = Net.of(self.mlp(1), critic_key, self.obs, self.action, target=True)
        actor = Net.of(self.mlp(2, gain=0.01), actor_key, self.obs)
        (_, _, policy), report = jax.lax.scan(update, (critic, actor, state["policy"]), batches)
        return policy, report

    def nearest(self, policy: Net, batches: Any, is_of_task: Array, experience: Experience, key: Array) -> Array:
        """The rows of the data whose observations and actions are nearest to those of the policy's rollouts."""
        model_key, start_key, rollout_key = jax.random.split(key, 3)
        dynamics = Dynamics(self.spec, members=1, widths=(32,))
        model, _ = jax.lax.scan(
            lambda model, batch: dynamics.update(model, batch, experience.optimizer), dynamics.init(model_key), batches
        )
        data: Any = experience.data
        is_start = is_of_task & (data.steps.extras["time"] == 0)
        starts = experience.sample(data, start_key, self.episodes, weights=is_start).obs
        steps: Any = dynamics.rollout(model, starts, lambda obs, *_: actions_of(policy, obs), rollout_key, LENGTH)
        wanted = jnp.concatenate([steps.obs, steps.action], -1).reshape(self.episodes * LENGTH, 1, -1)
        distances = jnp.square(wanted - jnp.concatenate([data.steps.obs, data.steps.action], -1)).sum(-1)
        return jnp.where(is_of_task, distances, jnp.inf).argmin(1)


DATA = {"data.path": control.recording(Distracted, Errands, 600, {})}
SETTINGS = {"steps": TASKS, "normalize.observations": False, "normalize.rewards": False} | control.rollout(rounds=1)


def keeping(name: str, by_model: bool) -> Arm:
    settings = SETTINGS | control.agent(by_model=by_model) | {"optimizer.schedule": "constant"}
    return Arm(name, control.config("bc", settings, agent=OER, env=Errands), uses=DATA)


CLAIM = Claim(
    paper="OER",
    statement=(
        "When offline tasks arrive in sequence, a small buffer of the steps nearest to the policy's rollouts in a "
        "learned model prevents more forgetting than a buffer of random steps."
    ),
    task=(
        "Learn three goals in sequence, each from 200 episodes of a careless script. Only 40 steps of each may be kept."
    ),
    arms=[keeping("OER", True), keeping("Random replay", False)],
    figure="Return over all three tasks, after training on the last",
    rule=Beats(0.5),
    note=(
        "This follows the paper's description, because no code was found. Both arms have the paper's second network, "
        "for behaviour cloning. The offline learner has one critic. Rollouts are matched to the data by observation "
        "and action after they are complete, and not step by step."
    ),
)
