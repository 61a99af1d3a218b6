"""The multiplier, the cost critic, the filters and the Lagrangian agents, on hand-made transitions."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from ml_collections import ConfigDict

from rljax import UsageError, control
from rljax.control import costs, filters
from rljax.control._scales import Moments, Scales
from rljax.recipes.control.costs import LagrangianPPO, LagrangianSAC, Recovery

SPEC = control.Spec(control.ArraySpec((1,)), control.ActionSpec("continuous", (), 1, ()))
MODEL = ConfigDict({"widths": (), "activation": "relu"})
KEY = jax.random.key(0)
ADAM = control.Descent({"rate": 0.05, "b1": 0.9, "b2": 0.99, "eps": 1e-8, "weight_decay": 0.0, "clip_norm": 0.0})
UNSCALED = Scales(None, None)


def played(cost, first=True, ended=True, valid=True):
    """Steps [T, E] that each pay 1."""
    cost = np.asarray(cost, np.float32)
    first, ended, valid = (np.broadcast_to(np.asarray(flag, bool), cost.shape) for flag in (first, ended, valid))
    zeros = np.zeros((*cost.shape, 1), np.float32)
    never = np.zeros_like(ended)
    reward = np.ones_like(cost)
    return control.Transitions(zeros, zeros, reward, zeros, never, ended, valid, {"first": first}, {"cost": cost})


def experience_of(steps, number=0, scales=UNSCALED, memory=()):
    """The steps [T, E] as a round, and as all that the buffer holds."""
    length, envs = steps.valid.shape
    rings = jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1), steps)
    replay = control.Replay(rings, jnp.zeros(envs, int), jnp.full(envs, length))
    fresh = scales.of_transitions(steps)
    return control.Experience(fresh, memory, replay, None, None, number, ADAM, scales, 0.5, lambda x, axis: x, steps)


def seen(count):
    return control.Seen(jnp.zeros((count, 1)), jnp.ones(count, bool), jnp.zeros(count), jnp.float32(1e6))


def follow(controller, rounds, numbers=None):
    """The multiplier after each of these rounds."""
    move = jax.jit(lambda multiplier, *round: controller.next_multiplier(multiplier, experience_of(*round))[0])
    history = [controller.first_multiplier()]
    for steps, number in zip(rounds, numbers or range(len(rounds)), strict=True):
        history.append(move(history[-1], steps, number))
    return history[1:]


def test_the_multiplier_counts_whole_episodes_across_rounds():
    # In the first environment an episode began before the first round, as in a warm-up. The second has a step that
    # reports no cost, and one that only resets.
    rounds = [
        played([[50, 1], [50, np.nan]], first=[[0, 1], [0, 0]], ended=[[0, 0], [1, 0]]),
        played([[4, 2], [8, 50]], first=[[1, 0], [0, 1]], ended=[[0, 1], [0, 1]], valid=[[1, 1], [1, 0]]),
        played([[16, 50], [50, 50]], first=[[0, 1], [1, 0]], ended=[[1, 0], [0, 0]]),
    ]
    none, one, again, two = follow(costs.Lagrangian(episodes=2), [rounds[i] for i in (0, 1, 1, 2)], (0, 1, 1, 2))
    assert (again.ended, again.total) == (1, 3)  # to learn twice from a round is not to count it twice
    assert (none.ended, one.ended, one.total) == (0, 1, 3)
    assert one.value == pytest.approx(0.01)
    assert two.episode_cost == pytest.approx((3 + 28) / 2)
    assert two.ended == 0


def test_the_controller_against_a_case_worked_by_hand():
    controller = costs.Lagrangian(limit=2, initial=1, ceiling=20, episodes=1, kp=1, ki=0.5, kd=2, smoothing=0.5)
    history = follow(controller, [played([[cost]]) for cost in (0, 8, 0, *[1000] * 9, 0)])
    # The smoothed costs are 0, 4 and 2, and the integrals -0.5, 0.25 and -0.25.
    np.testing.assert_allclose([math.log(each.value) for each in history[:2]], [-1.5, 0.25 + 0.5 + 2], rtol=1e-5)
    np.testing.assert_allclose([each.integral for each in history[:3]], [-0.5, 0.25, -0.25], rtol=1e-5)
    assert math.log(history[2].value) == pytest.approx(-0.25)
    assert history[-1].integral < math.log(20)  # it did not wind up beyond the ceiling
    assert history[-2].value == pytest.approx(20)


def test_an_initial_multiplier_out_of_bounds_is_refused():
    with pytest.raises(UsageError, match="initial multiplier"):
        costs.Lagrangian(initial=0).first_multiplier()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Listener(control.Replaying):
    """It always pushes right, and reports the rewards and the actions that it is given."""

    def init(self, key, returns):
        return {}

    def act(self, state, memory, seen, key, explore):
        return jnp.ones((len(seen.first), 1)), memory, {}

    def learn(self, state, experience, key):
        return state, {"paid": experience.fresh.reward, "did": experience.fresh.action}


class Five(control.LearnedReward):
    def reward(self, model, steps):
        return jnp.full(steps.reward.shape, 5.0)


@pytest.mark.parametrize("limit_is_outermost", [False, True])
def test_the_fine_comes_after_a_learned_reward(limit_is_outermost):
    agent = Listener(SPEC, MODEL)
    if limit_is_outermost:
        agent = costs.CostLimit(SPEC, MODEL, inner=Five(SPEC, MODEL, inner=agent), initial=0.5)
    else:
        agent = Five(SPEC, MODEL, inner=costs.CostLimit(SPEC, MODEL, inner=agent, initial=0.5))
    learn = jax.jit(lambda steps: agent.learn(agent.init(KEY, None), experience_of(steps), KEY)[1])
    np.testing.assert_allclose(learn(played([[0, 2, np.nan]]))["paid"], [[5, 4, 5]])


def test_costs_as_rewards_are_summed_with_their_own_discount_and_no_scale():
    steps = played([[1], [2], [4]], ended=[[0], [0], [1]])
    scales = Scales(None, Moments(0.0, 16.0, 1.0))

    def from_the_start(steps):
        experience = costs.costs_as_rewards(experience_of(steps, scales=scales), "cost", 0.25)
        return experience.sample(experience.replay, KEY, 1, 3, weights=jnp.array([[1.0, 0, 0]])).reward

    np.testing.assert_allclose(jax.jit(from_the_start)(steps), [1 + 2 / 4 + 4 / 16])


def bandit():
    """Episodes of one step, in which the action a pays a and costs a + 1. So a is worth it below a multiplier of 1."""
    action = np.linspace(-1, 1, 8, dtype=np.float32)[None]
    steps = played(action + 1)
    extras = steps.extras | {"logprobs": -0.5 * action**2 - 0.5 * math.log(2 * math.pi)}
    return steps._replace(action=action[..., None], reward=action, terminated=steps.truncated, extras=extras)


def trained(agent, state, experience):
    keys = jax.random.split(KEY, 150)
    return jax.lax.scan(lambda state, key: (agent.learn(state, experience, key)[0], None), state, keys)[0]


@pytest.mark.parametrize(
    "agent",
    [LagrangianPPO(SPEC, MODEL, epochs=1, minibatches=1), LagrangianSAC(SPEC, MODEL, batch=8, critics=1, subset=1)],
    ids=["ppo", "sac"],
)
def test_a_lagrangian_agent_weighs_the_cost_against_the_environments_own_reward(agent):
    # Rewards are normalised to 4 times their size, which must not move the price at which the agent changes its mind.
    scales = Scales(None, Moments(0.0, 1 / 16, 1.0))

    @jax.jit
    def choice(multiplier):
        state = agent.init(KEY, None)
        state["multiplier"] = state["multiplier"]._replace(value=multiplier)
        state = trained(agent, state, experience_of(jax.tree.map(jnp.asarray, bandit()), scales=scales))
        obs = seen(1).obs
        inputs = (obs, obs) if isinstance(agent, LagrangianSAC) else (obs,)
        return agent.act(state, (), seen(1), KEY, False)[0], state["cost_critic"](*inputs)

    for multiplier, sign in ((0.5, 1), (2.0, -1)):
        action, expected_cost = choice(multiplier)
        assert sign * action.item() > 0.1
        assert expected_cost.item() == pytest.approx(1, abs=0.05)


def test_recovery_replaces_only_the_actions_whose_risk_is_too_high():
    class Echo(Listener):
        def act(self, state, memory, seen, key, explore):
            return seen.obs, memory, {}

    # Nothing ends, and the inner agent would go on with the action 1, which costs 2. So a's risk is a + 1 + 2 / 3.
    agent = Recovery(SPEC, MODEL, inner=Echo(SPEC, MODEL, batch=8), threshold=1.5, risk_gamma=0.25, polyak=0.5)
    steps = bandit()
    steps = steps._replace(next_obs=steps.obs + 1, terminated=~steps.terminated, extras={"proposed_1": -steps.action})

    @jax.jit
    def filtered(steps):
        state = trained(agent, agent.init(KEY, None), experience_of(steps, memory=((), ())))
        return agent.filtered(state, (), seen(2), jnp.array([[-0.3], [0.0]]))[0]

    np.testing.assert_allclose(filtered(steps), [[-0.3], [-1]], atol=0.05)


class Rationed(filters.ActionFilter):
    """An episode's actions may add up to 1.5."""

    def first_filter_memory(self, count):
        return jnp.zeros((count, 1))

    def filtered(self, state, memory, seen, action):
        spent = jnp.where(seen.first[:, None], 0, memory)
        action = jnp.minimum(action, 1.5 - spent)
        return action, spent + action


class Halved(filters.ActionFilter):
    def filtered(self, state, memory, seen, action):
        return action / 2, memory


def test_behind_two_filters_an_agent_learns_from_its_own_proposals():
    agent = Halved(SPEC, MODEL, inner=Rationed(SPEC, MODEL, inner=Listener(SPEC, MODEL)))

    @jax.jit
    def play(first):
        def step(memory, first):
            action, memory, extras = agent.act(state, memory, seen(1)._replace(first=first), KEY, True)
            return memory, (action, extras)

        state = agent.init(KEY, None)
        _, (action, extras) = jax.lax.scan(step, agent.first_memory(1), first)
        steps = played(np.zeros((4, 1)))._replace(action=action, extras=extras)
        return action, agent.learn(state, experience_of(steps, memory=agent.first_memory(1)), KEY)[1]

    action, report = play(np.array([[True], [False], [False], [True]]))
    assert action.ravel().tolist() == [0.5, 0.25, 0, 0.5]
    assert report["did"].ravel().tolist() == [1, 1, 1, 1]
    assert (report["Rationed/replaced"], report["Halved/replaced"]) == (0.5, 0.75)


def test_what_cannot_work_is_refused():
    class Flat(filters.ActionFilter):
        def filtered(self, state, memory, seen, action):
            return action[:, 0], memory

    class Offline(Listener):
        online = False

    rollout = ConfigDict({"envs": 1, "length": 1})
    flat = Flat(SPEC, MODEL, inner=Listener(SPEC, MODEL))
    with pytest.raises(UsageError, match="must give actions of the shape"):
        jax.eval_shape(lambda: flat.act({"inner": {}}, ((), ()), seen(2), KEY, True))
    normalised = dataclasses.replace(experience_of(played([[0]])), scales=Scales(Moments(0.0, 1.0, 1.0), None))
    with pytest.raises(UsageError, match=r"turn off normalize\.observations"):
        flat.learn({"inner": {}}, normalised, KEY)
    with pytest.raises(UsageError, match="LagrangianPPO has none"):
        Recovery(SPEC, MODEL, inner=LagrangianPPO(SPEC, MODEL, minibatches=1)).check(rollout)
    with pytest.raises(UsageError, match="Offline learns offline"):
        costs.CostLimit(SPEC, MODEL, inner=Offline(SPEC, MODEL)).check(rollout)


def test_the_barrier_projection_against_a_general_solver():
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1.5, 1.5, (40, 3))
    slopes = rng.normal(size=(40, 3)) * (rng.random((40, 3)) > 0.3)
    slacks = rng.normal(size=40) - 0.5
    projections = np.asarray(jax.jit(filters.barrier_projection)(actions, slopes, slacks))
    for action, slope, slack, projection in zip(actions.clip(-1, 1), slopes, slacks, projections, strict=True):
        wanted = np.where(slope == 0, action, np.sign(slope))  # if no action is safe
        if np.abs(slope).sum() + slack >= 0:
            wanted = scipy.optimize.minimize(
                lambda x, action=action: np.square(x - action).sum(),
                wanted,
                bounds=[(-1, 1)] * 3,
                constraints=scipy.optimize.LinearConstraint(slope, -slack),
                method="SLSQP",
                tol=1e-10,
            ).x
        np.testing.assert_allclose(projection, wanted, atol=1e-3)
