"""The replay buffer: what it keeps, what an agent can write to it, and what is drawn from it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rljax
from rljax import UsageError
from rljax.control import ActionSpec, ArraySpec, Experience, Replay, Replaying, Spec, Transitions
from rljax.control._scales import Scales
from rljax.control.specs import ActionPart

SPEC = Spec(ArraySpec((1,)), ActionSpec.of(ActionPart(-np.ones(1), np.ones(1))))
KEY = jax.random.key(0)
PRIORITY = {"priority": jax.ShapeDtypeStruct((1,), jnp.float32)}


def steps_at(*times):
    """Transitions [T, 1] that show their time, pay 2 ** time, and have it as their priority."""
    time = jnp.array(times, float)[:, None]
    obs = time[..., None]
    return Transitions(obs, 0 * obs, 2**time, obs + 0.5, time < 0, time < 0, time >= 0, {"priority": time})


def experience_of(replay=None, data=None):
    return Experience(None, (), replay, data, None, 0, None, Scales(None, None), 0.5, lambda arrays, _: arrays)


def drawn(experience, n_steps, weights=None):
    """Each distinct sample's observation, reward, next observation and discount."""
    batch = jax.jit(lambda: experience.sample(experience.replay, KEY, 200, n_steps, weights))()
    found = np.stack([batch.obs[:, 0], batch.reward, batch.next_obs[:, 0], batch.extras["discount"]], 1)
    return np.unique(found, axis=0).tolist()


def test_n_step_samples_stop_at_an_episodes_end_and_at_the_newest_step():
    steps = steps_at(*range(9))  # in a ring of 7, with a step that only resets
    time = steps.obs[..., 0]
    steps = steps._replace(terminated=time == 3, truncated=time == 6, valid=time != 4)
    replay = Replay.empty(SPEC, 1, 7)
    for part in (slice(5), slice(5, None)):
        replay = jax.jit(Replay.adding)(replay, jax.tree.map(lambda array, part=part: array[part], steps))
    assert drawn(experience_of(replay), 3) == [
        [1, 6, 3.5, 0],
        [2, 8, 3.5, 0],
        [3, 8, 3.5, 0],
        [5, 64, 6.5, 0.25],  # a time limit bootstraps
        [6, 64, 6.5, 0.5],
        [7, 256, 8.5, 0.25],
        [8, 256, 8.5, 0.5],
    ]


def test_no_window_runs_into_or_out_of_inserted_steps():
    fill = jax.jit(lambda: Replay.empty(SPEC, 1, 9).adding(steps_at(0)).inserting(steps_at(7, 8)).adding(steps_at(1)))
    assert drawn(experience_of(fill()), 2) == [
        [0, 1, 0.5, 0.5],
        [1, 2, 1.5, 0.5],
        [7, 256, 8.5, 0.25],
        [8, 256, 8.5, 0.5],
    ]


def test_a_cut_truncates_the_newest_step_of_the_chosen_rings():
    replay = Replay.empty(SPEC, 2, 3)._replace(next=jnp.array([2, 0]))
    assert replay.cut(np.array([True, True])).steps.truncated.tolist() == [[0, 1, 0], [0, 0, 1]]
    assert replay.cut(np.array([False, True])).steps.truncated.tolist() == [[0, 0, 0], [0, 0, 1]]


def test_priorities_are_written_by_slot_and_decide_what_is_drawn():
    @jax.jit
    def draw_twice():
        replay = Replay.empty(SPEC, 1, 5, PRIORITY).adding(steps_at(0, 1, 3))
        weights = replay.steps.extras["priority"].at[0, 4].set(9)  # nothing is there yet
        first = experience_of().sample(replay, KEY, 1000, weights=weights)
        replay = replay.updating(first.extras["slot"], priority=jnp.where(first.obs[:, 0] == 3, 0.0, 1.0))
        return first, experience_of().sample(replay, KEY, 20, weights=replay.steps.extras["priority"])

    first, second = jax.device_get(draw_twice())
    assert np.bincount(first.obs[:, 0].astype(int)) / 1000 == pytest.approx([0, 0.25, 0, 0.75], abs=0.04)
    np.testing.assert_array_equal(first.extras["priority"], first.obs[:, 0])
    assert (second.obs == 1).all()


def test_a_relabelling_reaches_fresh_steps_and_every_step_of_an_n_step_sum():
    experience = experience_of(jax.jit(lambda: Replay.empty(SPEC, 1, 2).adding(steps_at(0, 1)))())
    experience = dataclasses.replace(experience, raw_fresh=steps_at(2))
    experience = experience.relabelled(lambda steps: steps._replace(reward=steps.reward + 10))
    experience = experience.relabelled(lambda steps: steps._replace(reward=-steps.reward))
    assert experience.fresh.reward.item() == -14
    assert drawn(experience, 2) == [[0, -17, 1.5, 0.25], [1, -12, 1.5, 0.5]]


def test_a_batch_takes_its_share_from_recorded_episodes_and_keeps_the_extras_that_both_have():
    @jax.jit
    def draw():
        replay = Replay.empty(SPEC, 1, 1, PRIORITY).adding(steps_at(1))
        data = Replay.empty(SPEC, 1, 1).adding(steps_at(2))
        return Replaying(SPEC, None, batch=4, data_share=0.25).sample(experience_of(replay, data), KEY)

    batch = draw()
    assert batch.obs.ravel().tolist() == [1, 1, 1, 2] and set(batch.extras) == {"discount", "slot"}


def test_sampling_from_nothing_is_refused():
    with pytest.raises(UsageError, match="nothing to sample"):
        experience_of().sample(None, KEY, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mirroring(Replaying):
    """It notes the cart's place as it acts, and also remembers each step with that note negated."""

    def init(self, key, returns):
        return {}

    def act(self, state, memory, seen, key, explore):
        return jnp.zeros(len(seen.first), int), memory, {"place": seen.obs[:, 0]}

    def remember(self, state, replay, fresh, key):
        return replay.adding(fresh).inserting(fresh._replace(extras={"place": -fresh.extras["place"]}))

    def learn(self, state, experience, key):
        batch = self.sample(experience, key)
        ratio = batch.extras["place"] / batch.obs[:, 0]
        return state, {"size": jnp.abs(ratio), "mirrored": ratio < 0}


def test_an_agent_learns_from_its_own_extras_and_from_what_it_wrote():
    config = rljax.control_config("dqn,smoke", agent=Mirroring)
    learner = config.recipe.learner(config)
    _, metrics = learner.update(learner.init().train, None, 1)
    assert metrics["size"] == pytest.approx(1) and 0.25 < metrics["mirrored"] < 0.75
