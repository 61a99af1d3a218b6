"""The shipped learned rewards, on transitions that are made by hand."""

import dataclasses
import math
from types import SimpleNamespace
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict

from rljax import UsageError, control
from rljax.control import reward_learning
from rljax.control._scales import Scales
from rljax.control.specs import ActionPart
from rljax.recipes.control import BC, PPO, SAC
from rljax.recipes.control.rewards import GAIL, HERON, RND, Preferences

ACTION = control.ActionSpec.of(ActionPart(np.array([-1.0]), np.array([1.0])))
LINE = control.Spec(control.ArraySpec((1,)), ACTION)
MODEL = ConfigDict(dict(widths=(), activation="relu"))  # linear networks, which compile soon
KEY = jax.random.key(0)
SETTINGS = dict(rate=0.1, b1=0.9, b2=0.99, eps=1e-8, weight_decay=0.0, clip_norm=0.0)


@pytest.fixture(autouse=True)
def plain_first_weights(monkeypatch):
    """Orthogonal and truncated ones take longer to compile than all the rest."""
    monkeypatch.setattr(nn.initializers, "orthogonal", lambda gain: nn.initializers.uniform(gain))


def around(wrapper, inner=None, spec=LINE, **settings):
    return wrapper(spec, MODEL, inner=inner or PPO(spec, MODEL, gamma=0.5), **settings)


def steps_at(places, action=0.0, **fields):
    """Transitions [T, E] that stay at these places on a line."""
    places = np.asarray(places, np.float32)
    never = np.zeros(places.shape, bool)
    obs = places[..., None]
    steps = control.Transitions(obs, np.full_like(obs, action), 0 * places, obs, never, never, ~never, {})
    return steps._replace(**fields)


def experience_of(fresh, round=0, data=None):
    if data is not None:
        length, envs = data.valid.shape
        data = control.Replay.empty(LINE, envs, length).adding(data)
    descent = control.Descent(SETTINGS)
    return control.Experience(
        fresh, (), None, data, None, round, descent, Scales(None, None), 0.5, lambda x, _: x, fresh
    )


def test_the_penalty_is_of_the_whole_gradient_between_the_inputs():
    def score(inputs):
        return inputs["x"][:, 0] ** 2 + 4 * inputs["y"]

    first = {"x": np.zeros((2, 1)), "y": np.zeros(2)}
    second = {"x": np.full((2, 1), 6.0), "y": np.ones(2)}
    penalty = jax.jit(lambda: reward_learning.gradient_penalty(score, first, second, [0.25, 0.0]))()
    assert penalty == pytest.approx([(5 - 1) ** 2, (4 - 1) ** 2])  # the gradients are (3, 4) and (0, 4)


def test_a_slope_below_one_has_no_penalty():
    def penalty(slope):
        return reward_learning.gradient_penalty(lambda x: slope * x, np.zeros(1), np.ones(1), [0.5])[0]

    penalties, gradients = jax.jit(jax.vmap(jax.value_and_grad(penalty)))(np.float32([0, 0.5, -3]))
    assert penalties.tolist() == [0, 0, 4]
    assert gradients.tolist() == [0, 0, -4]


def test_a_time_limit_cuts_both_segments_and_a_termination_only_its_own():
    valid = np.array([[[1, 1, 1], [1, 0, 0]]] * 3, bool)
    terminated = np.zeros_like(valid)
    terminated[1, 1, 0] = True
    terminated[2, 1, 2] = True  # of a later episode
    kept = jax.jit(reward_learning.comparable_steps)(valid, terminated)
    assert np.sum(np.asarray(kept), -1).tolist() == [[1, 1], [3, 1], [1, 1]]


@pytest.mark.parametrize(("lapse", "chance"), [(0.0, 0.75), (0.2, 0.7)])
def test_the_preference_loss_allows_for_random_answers(lapse, chance):
    losses = jax.jit(lambda: reward_learning.preference_loss([math.log(3)] * 3, [1, 0, 0.5], lapse=lapse))()
    right = -math.log(chance)
    wrong = -math.log(1 - chance)
    assert losses == pytest.approx([right, wrong, (right + wrong) / 2], rel=1e-5)


def test_rnd_pays_for_unseen_places_whatever_the_goal():
    array = control.ArraySpec((1,))
    spec = control.Spec({"observation": array, "achieved_goal": array, "desired_goal": array}, ACTION)
    rnd = around(RND, spec=spec, features=4, batch=8, epochs=150)

    def with_goals(steps, achieved, desired):
        obs = {"observation": steps.obs, "achieved_goal": achieved * steps.obs, "desired_goal": desired + 0 * steps.obs}
        return steps._replace(obs=jax.tree.map(np.zeros_like, obs), next_obs=obs)  # the place that it reaches counts

    seen = steps_at(np.linspace(-1, 1, 8).reshape(4, 2))

    @jax.jit
    def bonuses():
        first = rnd.init_model(KEY)
        model, _ = rnd.update(first, experience_of(with_goals(seen, 1, 0)), KEY)
        probes = [(first, 1, 0), (model, 1, 0), (model, 1, 9), (model, -1, 0)]
        return [rnd.reward(model, with_goals(seen, achieved, desired)) for model, achieved, desired in probes]

    at_first, known, other_goal, unseen = jax.device_get(bonuses())
    assert not at_first.any()
    assert np.array_equal(known, other_goal)
    assert unseen.mean() > 100 * known.mean() > 0


def test_gail_pays_for_the_experts_actions_and_endings():
    gail = around(GAIL, penalty=0.0, batch=8, epochs=100)
    places = np.linspace(-1, 1, 8).reshape(4, 2)
    ended = np.ones((4, 2), bool)
    own = steps_at(places, -1.0)
    expert = steps_at(places, 1.0, terminated=ended)

    @jax.jit
    def rewards():
        model, _ = gail.update(gail.init_model(KEY), experience_of(own, data=expert), KEY)
        published = dataclasses.replace(gail, absorbing=False)
        absorbed = model.discriminator(gail.obs, gail.action, jnp.ones((1, 1)))
        return gail.reward(model, own), published.reward(model, expert), gail.reward(model, expert), absorbed

    of_own, of_expert, with_ending, logit = jax.device_get(rewards())
    assert of_own.max() < 0.1
    assert of_expert.min() > 2
    assert logit > 2
    assert with_ending - of_expert == pytest.approx(
        np.log1p(np.exp(logit.item())), rel=1e-4
    )  # gamma / (1 - gamma) is 1


def test_gail_pays_for_the_absorbing_state_after_a_termination_and_not_after_a_time_limit():
    gail = around(GAIL, inner=PPO(LINE, MODEL, gamma=0.75))
    steps = steps_at([[0, 0, 0]], terminated=np.array([[0, 1, 0]], bool), truncated=np.array([[0, 0, 1]], bool))

    def discriminator(obs, action, is_absorbing):  # the odds are 1, and 3 in the absorbing state
        return math.log(3) * is_absorbing

    found = jax.jit(lambda: gail.reward(gail.init_model(KEY)._replace(discriminator=discriminator), steps))()
    np.testing.assert_allclose(found, math.log(2) + np.array([[0, 3 * math.log(4), 0]]), rtol=1e-5)


def test_gails_discriminator_sees_the_absorbing_state_once_for_each_termination():
    class Discriminator:  # the odds are 1 to 2 for the agent, 2 for the expert, and 3 in the absorbing state
        def __call__(self, obs, action, is_absorbing):
            return math.log(2) * action + math.log(3) * is_absorbing

        def frozen(self):
            return self

    gail = around(GAIL, penalty=0.0, batch=3)
    step = np.arange(3)[:, None]
    own = steps_at(0 * step, -1.0, terminated=step < 1, truncated=step == 2)
    expert = steps_at(0 * step, 1.0, terminated=step < 2, truncated=step == 2)
    model = SimpleNamespace(discriminator=Discriminator(), obs=reward_learning.Moments.first((1,)))
    loss, _ = jax.jit(lambda: gail._loss(model, own, expert, KEY))()
    assert loss == pytest.approx(-2 * math.log(2 / 3) - math.log(1 / 4) / 3 - 2 * math.log(3 / 4) / 3, rel=1e-5)


def test_gails_penalty_holds_the_discriminators_slope_near_one():
    gail = around(GAIL, absorbing=False, batch=4, epochs=100, rate_scale=0.3)
    own = steps_at(np.zeros((2, 2)), -1.0)
    expert = steps_at(np.zeros((2, 2)), 1.0)
    model, _ = jax.jit(lambda: gail.update(gail.init_model(KEY), experience_of(own, data=expert), KEY))()
    by_obs, by_action, _ = np.asarray(model.discriminator.params["Dense_0/kernel"])[:, 0]
    assert by_action > 0.5
    assert math.hypot(by_obs, by_action) == pytest.approx(1, abs=0.1)  # without the penalty it passes 2


def test_preferences_are_asked_within_the_budget_and_give_the_teachers_reward():
    asked = []

    class Contrary(Preferences):
        def teacher(self, first, second, key):
            jax.debug.callback(lambda reward: asked.append(len(reward)), first.reward)
            return (1 - super().teacher(first, second, key)).at[0].set(jnp.nan)

    # A round has 8 steps, so it first learns in round 2.
    sizes = dict(budget=32, queries=8, every=16, segment=2, candidates=2, members=2, updates=30, batch=8)
    contrary = around(Contrary, SAC(LINE, MODEL, warmup=24), opening_share=0.5, **sizes)
    places = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)
    fresh = steps_at(places, reward=places)

    def one_seed(key):
        def one_round(model, number):
            model, report = contrary.update(model, experience_of(fresh, number), jax.random.fold_in(key, number))
            return model, report["comparisons"]

        model, comparisons = jax.lax.scan(one_round, contrary.init_model(key), jnp.arange(1, 10))
        return comparisons, contrary.reward(model, fresh), model.comparisons.counts

    comparisons, rewards, counts = jax.device_get(jax.jit(jax.vmap(one_seed))(KEY[None]))
    assert comparisons.tolist() == [[0, 16, 16, 24, 24, 32, 32, 32, 32]]
    assert asked == [8, 8, 8, 8]
    assert not counts[0, ::8].any()
    assert counts[0].reshape(4, -1).any(1).all()  # each session has places of its own
    assert (np.diff(rewards.ravel()) < 0).all()
    assert np.sqrt(np.square(rewards).mean()) == pytest.approx(1, abs=0.4)


class Opposed(NamedTuple):
    """Stands in for an ensemble whose two rewards are the action and minus the action. An update changes nothing."""

    def __call__(self, obs, action):
        return jnp.stack([action, -action])

    def descend(self, loss, optimizer, scale):
        return self, {"loss": loss(self)[0]}


def test_the_teacher_is_asked_where_the_members_disagree_most_on_the_comparable_steps():
    preferences = around(Preferences, budget=2, queries=2, candidates=2, segment=2, members=2)
    # In each pair but the first, the second segment ends after one step: by a termination, then twice by a time limit.
    terminated, truncated = np.zeros((2, 8, 2), bool)
    terminated[3, 0] = truncated[5, 0] = truncated[7, 0] = True
    actions = np.zeros((8, 2, 1), np.float32)
    actions[::2, :, 0] = [[0.1, 0.1], [0.5, 0.4], [0.6, 0.2], [0, 1]]  # so the gaps are 0.2, 0.9, 0.6 and 0
    steps = steps_at(np.zeros((8, 2)), terminated=terminated, truncated=truncated)
    steps = steps._replace(action=actions, reward=np.float32([[-1, 3], [0, 9]] * 4))
    steps.valid[3::2, 1] = False
    experience = SimpleNamespace(replay=1, windows=lambda *_: jax.tree.map(jnp.asarray, steps))

    @jax.jit
    def asked():
        model = preferences.init_model(KEY)._replace(ensemble=Opposed())
        comparisons = preferences._asked(model, experience, 0, KEY).comparisons
        return comparisons.pairs, comparisons.preference

    pairs, preference = jax.device_get(asked())
    assert pairs.action[:, 0, 0, 0] == pytest.approx([0.5, 0.6])
    assert pairs.valid.sum(-1).tolist() == [[2, 1], [1, 1]]
    assert preference.tolist() == [1, 0]  # the first's return is 2, then -1, and the second's is 0


def test_each_member_learns_from_a_comparison_as_often_as_its_resample_has_it():
    preferences = around(Preferences, budget=1, queries=1, segment=2, members=2, lapse=0.0, updates=1, batch=1)
    actions = np.float32([[[[0.5], [0.9]], [[0.5 - math.log(3)], [0]]]])  # on the valid steps, the odds are 3 to 1

    @jax.jit
    def loss():
        model = preferences.init_model(KEY)
        pairs = model.comparisons.pairs._replace(action=actions, valid=np.array([[[True, False]] * 2]))
        comparisons = model.comparisons._make(jax.tree.map(jnp.asarray, (pairs, np.ones(1), np.float32([[3, 1]]))))
        model = model._replace(ensemble=Opposed(), comparisons=comparisons, asked=1)
        return preferences._trained(model, None, KEY).report["loss"]

    assert loss() == pytest.approx(-(3 * math.log(3 / 4) + math.log(1 / 4)) / 4, rel=1e-5)


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_heron_goes_down_the_ranking_in_any_unit(unit):
    heron = around(HERON, signals=("-cost", "reward"))
    assert heron.info_keys == ("cost",)

    def segments(costs, rewards):
        rewards = np.float32(rewards)[:, None]
        return steps_at(0 * rewards, reward=unit * rewards, info={"cost": np.float32(costs)[:, None]})

    # Both deviations are about 4, in the first unit.
    first = segments([np.nan, 9, 1, 0], [0, 9, 9, 1])
    second = segments([9, 0, 0, 1], [9, 0, 0, 0])
    np.testing.assert_array_equal(jax.jit(heron.teacher)(first, second, KEY), [1, 0, 1, np.nan])


@pytest.mark.parametrize(
    ("wrapper", "inner", "settings", "length", "message"),
    [
        (RND, BC(LINE, MODEL), {}, 4, "BC is offline"),
        (RND, PPO(LINE, MODEL), {}, 1, "rollout.length of at least 2"),
        (GAIL, around(RND), {}, 4, "GAIL replaces the reward of RND"),
        (GAIL, PPO(LINE, MODEL, gamma=1.0), {}, 4, "gamma must be below 1"),
        (Preferences, None, dict(budget=70), 4, "a multiple of the queries"),
        (Preferences, None, dict(members=1), 4, "set candidates=1"),
        (HERON, None, {}, 4, "signals must be names"),
        (HERON, None, dict(signals="cost"), 4, "signals must be names"),
    ],
)
def test_what_cannot_work_is_refused(wrapper, inner, settings, length, message):
    with pytest.raises(UsageError, match=message):
        around(wrapper, inner, **settings).check(ConfigDict(dict(envs=4, length=length)))
