"""The planners, the learned ensemble, and what PETS and MBPO make of them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict

from rljax import UsageError, control
from rljax.control._pixels import Pixels
from rljax.control._scales import Moments, Scales
from rljax.control.dynamics import Dynamics
from rljax.control.planners import cross_entropy_method, mppi, shifted_plan
from rljax.control.specs import ActionPart
from rljax.recipes.control import PPO, SAC
from rljax.recipes.control.world_models import MBPO, PETS, Dyna
from rljax.recipes.control.world_models._dyna import _ring_of

KEY = jax.random.key(0)
BOUND = np.ones(1, np.float32)
SPEC = control.Spec(control.ArraySpec((1,)), control.ActionSpec.of(ActionPart(-BOUND, BOUND)))
MODEL = ConfigDict({"widths": (4,), "activation": "relu"})
ROLLOUT = ConfigDict({"envs": 1, "length": 1})
ADAM = control.Descent({"rate": 0.02, "b1": 0.9, "b2": 0.99, "eps": 1e-8, "weight_decay": 0.0, "clip_norm": 0.0})


def transitions(obs, action, next_obs, reward, terminated=False, **info):
    false = jnp.zeros(reward.shape, bool)
    return control.Transitions(obs, action, reward, next_obs, false | terminated, false, ~false, {}, info)


def test_planners_follow_their_papers_loops_on_the_plans_that_they_drew():
    def by_hand(planner, **settings):
        drawn = []

        def score(plans, key):
            jax.debug.callback(lambda plans: drawn.append(np.array(plans)), plans, ordered=True)
            return plans.sum((1, 2)).at[1].set(jnp.nan)

        plan = jax.jit(lambda: planner(score, jnp.full((2, 1), 0.25), KEY, candidates=200, **settings))()
        jax.effects_barrier()
        assert (drawn[0][0] == 0.25).all() and np.abs(drawn).max() == 1
        return plan, [np.delete(plans, 1, 0) for plans in drawn]

    plan, drawn = by_hand(cross_entropy_method, elites=5, iterations=2, momentum=0.1)
    mean = 0.25
    for plans in drawn:
        mean = 0.1 * mean + 0.9 * plans[np.argsort(-plans.sum((1, 2)), kind="stable")[:5]].mean(0)
    np.testing.assert_allclose(plan, mean, atol=1e-6)
    assert drawn[1].std() < 0.5 * drawn[0].std()

    plan, (plans,) = by_hand(mppi, temperature=0.5)
    np.testing.assert_allclose(plan, np.average(plans, 0, np.exp(plans.sum((1, 2)) / 0.5)), atol=1e-5)
    assert jax.jit(shifted_plan)(np.array([[[0.5], [-1.0]]])).tolist() == [[[-1.0], [0.0]]]


def linear_model(dynamics, ends_after=1e3):
    """Member m moves by the action, pays the observation plus 10 m, and ends past `ends_after`. Any cost is 2."""
    model = dynamics.init(KEY)
    numbers = 2 + len(dynamics.info_keys)
    kernel = np.zeros((dynamics.members, 2, 2 * numbers + 1), np.float32)
    bias = np.zeros((dynamics.members, 2 * numbers + 1), np.float32)
    kernel[:, 1, 0] = kernel[:, 0, 1] = 1
    bias[:, 1] = 10 * np.arange(dynamics.members)
    bias[:, 2:numbers] = 2
    bias[:, numbers:-1] = -100  # the least variance
    kernel[:, 0, -1] = 100
    bias[:, -1] = -100 * ends_after
    net = dataclasses.replace(model.net, params={"layer_0_kernel": kernel, "layer_0_bias": bias})
    return model._replace(net=net, outcomes=model.outcomes._replace(mean=model.outcomes.mean.at[-1].set(0.5)))


def test_a_row_goes_to_its_member_and_has_the_likelihood_of_a_gaussian():
    dynamics = Dynamics(SPEC, members=2, widths=())

    @jax.jit
    def run():
        model = linear_model(dynamics, ends_after=1.0)
        obs = jnp.array([[0.0], [1.0], [2.0]])
        steps = dynamics.step(model, obs, 0.5 + 0 * obs, KEY, first_member=1, noise=False)
        happened = transitions(obs, 0 * obs, obs + 0.01, jnp.array([0.0, 11.0, 2.0]), obs[:, 0] > 1)
        return steps, dynamics.log_likelihood(model, happened)

    steps, likelihoods = run()
    np.testing.assert_allclose(steps.next_obs[:, 0], [0.5, 1.5, 2.5], atol=1e-5)
    np.testing.assert_allclose(steps.reward, [10, 1, 12], atol=1e-5)
    assert steps.terminated[::2].tolist() == [False, True]
    both = 10 - math.log(2 * math.pi) - 0.5 * 0.01**2 * math.exp(10)  # two numbers, each of variance exp(-10)
    np.testing.assert_allclose(likelihoods, [both, both + math.log(0.5), both], atol=1e-3)


def test_the_model_learns_in_any_units_and_keeps_what_never_varies():
    spec = dataclasses.replace(SPEC, observation={"goal": control.ArraySpec((1, 1)), "x": control.ArraySpec((1,))})
    dynamics = Dynamics(spec, members=2, widths=(8,), info_keys=("cost",))

    def truth(key):
        place, goal, action = jax.random.uniform(key, (3, 64, 1), minval=-1)
        obs = {"goal": goal[..., None], "x": 1000 + 100 * place}
        cost = jnp.where(action[:, 0] > 0, action[:, 0], jnp.nan)
        return transitions(obs, action, obs | {"x": obs["x"] + 20 * action}, 0.01 * place[:, 0], cost=cost)

    @jax.jit
    def run():
        keys = jax.random.split(KEY, 400)
        model, _ = jax.lax.scan(lambda model, key: dynamics.update(model, truth(key), ADAM), dynamics.init(KEY), keys)
        real = truth(KEY)
        return real, dynamics.step(model, real.obs, real.action, KEY)

    real, imagined = jax.device_get(run())
    assert np.abs(imagined.next_obs["x"] - real.next_obs["x"]).mean() < 2
    assert np.abs(imagined.reward - real.reward).mean() < 1e-3
    assert np.abs(imagined.info["cost"] - np.nan_to_num(real.info["cost"])).mean() < 0.1
    assert (imagined.next_obs["goal"] == real.obs["goal"]).all() and not imagined.terminated.any()


def test_pets_scores_plans_by_all_members_until_they_end_and_takes_the_best():
    model = ConfigDict({"widths": (), "activation": "relu"})
    agent = PETS(SPEC, model, members=2, particles=2, lookahead=3, candidates=32, elites=4, gamma=0.5)

    @jax.jit
    def run():
        plans = jnp.array([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]])[..., None]
        scores = agent.scores(linear_model(agent.dynamics, ends_after=1.5), jnp.ones(1), plans, KEY)
        seen = control.Seen(jnp.zeros((1, 1)), jnp.ones(1, bool), jnp.zeros(1), jnp.zeros(()))
        return scores, agent.act({"dynamics": linear_model(agent.dynamics)}, agent.first_memory(1), seen, KEY, False)

    scores, (action, memory, _) = run()
    np.testing.assert_allclose(scores, [6 + 6 / 2 + 6 / 4, 6 + 7 / 2], atol=0.05)
    assert action[0, 0] > 0.8 and memory[0, -1, 0] == 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Witness(control.Replaying):
    """It does what it sees, and keeps the last batch that it drew."""

    def init(self, key, returns):
        return {"batch": jnp.zeros((self.batch, 4)), "lessons": 0}

    def act(self, state, memory, seen, key, explore):
        return seen.obs, memory, {}

    def learn(self, state, experience, key):
        steps = self.sample(experience, key)
        batch = jnp.column_stack([steps.obs, steps.next_obs, steps.reward, steps.extras["discount"]])
        return {"batch": batch, "lessons": state["lessons"] + 1}, {}


def experience_of(obs_moments=None, extras=(), **info):
    """Its buffer has one step, which stays at 1 and pays -7."""
    one = jnp.ones((1, 1, 1))
    steps = transitions(one, 0 * one, one, jnp.full((1, 1), -7.0), **{name: one[0] * x for name, x in info.items()})
    replay = control.Replay(steps._replace(extras=dict.fromkeys(extras, one)), jnp.zeros(1, int), jnp.ones(1, int))
    scales = Scales(obs_moments, None, Pixels())
    return control.Experience(
        steps, (), replay, None, None, jnp.zeros((), int), ADAM, scales, 0.5, lambda arrays, axis: arrays, steps
    )


def test_imagined_steps_are_normalised_and_get_wrappers_rewards():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Frozen(Dyna):
        def fit_model(self, model, experience, key):
            return model, {}

    inner = Witness(SPEC, MODEL, batch=256, n_steps=2)
    settings = dict(members=1, model_widths=(), rollouts=4, rollout_length=2, real_share=0.25, repeats=3)
    agent = Frozen(SPEC, MODEL, inner=inner, predicted_info=("cost",), **settings)

    @jax.jit
    def run():
        halving = Moments(jnp.zeros(1), jnp.full(1, 4.0), jnp.ones(()))
        experience = experience_of(halving, cost=5.0).rewarded(lambda steps: steps.reward + 100 * steps.obs[..., 0])
        experience = experience.relabelled(lambda steps: steps._replace(reward=steps.reward - steps.info["cost"]))
        state = agent.init(KEY, None) | {"dynamics": linear_model(agent.dynamics)}
        return agent.learn(state, experience, KEY)[0]["inner"]

    state = jax.device_get(run())
    # The policy sees half of each observation, so a rollout goes from 1 to 1.5 to 2.25, and pays 99 and then 149.5.
    kinds = np.array([[0.5, 1.125, 99 + 149.5 / 2, 0.25], [0.75, 1.125, 149.5, 0.5], [0.5, 0.5, -7 + 100 - 5, 0.5]])
    matches = np.isclose(state["batch"][:, None], kinds, rtol=0.03).all(2)
    assert matches.any(1).all()
    np.testing.assert_allclose(matches.mean(0), [3 / 7, 3 / 7, 1 / 7], atol=0.1)
    assert state["lessons"] == 3


def test_no_target_runs_from_one_window_of_dynas_buffer_into_the_next():
    # The first window is whole, the second terminates at once, and the third is cut short.
    valid, terminated = np.array([[[1, 1], [1, 0], [1, 0]], [[0, 0], [1, 0], [0, 0]]], bool)
    obs = np.zeros((3, 2, 1), np.float32)
    windows = control.Transitions(obs, obs, obs[..., 0], obs, terminated, valid & False, valid, {})
    steps = jax.device_get(jax.jit(_ring_of)(windows)).steps
    assert steps.terminated[0, :4].tolist() == [False, False, True, False]
    assert steps.truncated[0, :4].tolist() == [False, True, False, True]


def test_rollouts_start_from_rewritten_steps_and_are_not_rewritten_again():
    inner = Witness(SPEC, MODEL, batch=2)
    agent = Dyna(SPEC, MODEL, inner=inner, members=1, model_widths=(), model_batch=2, rollouts=2, real_share=0.0)

    @jax.jit
    def run():
        experience = experience_of().rewritten(lambda source, steps, key: steps._replace(obs=steps.obs + 3))
        return agent.learn(agent.init(KEY, None), experience, KEY)[0]["inner"]["batch"]

    np.testing.assert_allclose(run(), [[4, 1, -7, 0.5]] * 2, atol=1e-5)


def test_what_cannot_work_is_refused():
    def learn(agent, **parts):
        jax.eval_shape(lambda: agent.learn({}, experience_of(**parts), KEY))

    with pytest.raises(UsageError, match=r"predicted_info to \('cost',\)"):
        learn(MBPO(SPEC, MODEL), cost=1.0)
    with pytest.raises(UsageError, match="keeps priority from acting"):
        learn(MBPO(SPEC, MODEL), extras=["priority"])
    with pytest.raises(UsageError, match="Turn off normalize"):
        learn(PETS(SPEC, MODEL), obs_moments=Moments.first((1,)))
    with pytest.raises(UsageError, match="multiple of"):
        PETS(SPEC, MODEL, particles=3).check(ROLLOUT)
    with pytest.raises(UsageError, match="PPO has none"):
        Dyna(SPEC, MODEL, inner=PPO(SPEC, MODEL, minibatches=1)).check(ROLLOUT)
    with pytest.raises(UsageError, match="innermost"):
        Dyna(SPEC, MODEL, inner=control.Wrapper(SPEC, MODEL, inner=SAC(SPEC, MODEL))).check(ROLLOUT)
    with pytest.raises(UsageError, match="no images"):
        Dynamics(dataclasses.replace(SPEC, observation=control.ArraySpec((32, 32), np.uint8, (-2, -1))))
