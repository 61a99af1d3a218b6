"""Denoisers as policies of chunks of actions. tests/recipes/test_control_updates.py has each method's update."""

import dataclasses
import json
import runpy
import shutil

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import gym, lines, untimed

import rljax
from rljax import UsageError
from rljax.config import Stage, override
from rljax.control import Experience, Plan, Replay, Transitions, Wrapper
from rljax.control._pixels import Pixels
from rljax.control._scales import Scales

MAZE = {"env.name": "point_maze"}


def agent_of(config):
    return config.recipe.learner(config).agent


def test_a_plan_is_followed_until_it_is_spent_or_an_episode_begins():
    follow = jax.jit(lambda plan, first, chunks: plan.followed(first, lambda: chunks, 3))
    plan = Plan(jnp.zeros((2, 4, 1)), jnp.full(2, 4))
    taken = []
    for time in range(6):
        chunks = np.broadcast_to(np.float32(10 * time + np.arange(4))[:, None], (2, 4, 1))
        action, plan = follow(plan, np.array([time == 0, time in (0, 2)]), chunks)
        taken.append(action[:, 0])
    assert np.transpose(taken).tolist() == [[0, 1, 2, 30, 31, 32], [0, 1, 20, 21, 22, 50]]


def test_a_chunk_stops_at_an_episodes_end_and_is_whole_only_if_that_terminated():
    time = np.arange(8, dtype=np.float32)  # the episodes are 0 to 3, which terminates; 4 and 5, at a limit; and 6 and 7
    steps = Transitions(time, time[:, None] / 5, np.ones(8), time + 1, time == 3, time == 5, time >= 0, {})
    data = Replay(jax.tree.map(lambda x: jnp.asarray(x[None]), steps), jnp.zeros(1, int), jnp.full(1, 8))
    experience = Experience(None, (), None, data, None, 0, None, Scales(None, None, Pixels()), 0.5, lambda x, _: x)
    key = jax.random.key(0)
    batch, returns = jax.device_get(
        jax.jit(lambda: (experience.chunks(data, key, 64, 3), experience.returns(data, key, 64, 9)))()
    )
    starts, rows = np.unique(batch.obs, return_index=True)
    assert starts.tolist() == time.tolist()
    chunks = [[0, 1, 2], [1, 2, 3], [2, 3, 3], [3, 3, 3], [4, 5, 5], [5, 5, 5], [5, 5, 5], [5, 5, 5]]  # 5 is the bound
    np.testing.assert_allclose(5 * batch.action[rows, :, 0], chunks, rtol=1e-6)
    assert batch.extras["whole"][rows].tolist() == [True] * 4 + [False] * 4
    assert batch.reward[rows].tolist() == [1.75, 1.75, 1.5, 1, 1.5, 1, 1.5, 1]
    assert batch.extras["discount"][rows].tolist() == [0.125, 0, 0, 0, 0.25, 0.5, 0.25, 0.5]
    assert batch.next_obs[rows].tolist() == [3, 4, 4, 4, 6, 6, 8, 8]
    assert returns[rows].tolist() == [1.875, 1.75, 1.5, 1, 2, 2, 2, 2]


def test_copies_that_share_an_encoding_give_the_gradient_of_a_repeated_batch():
    agent = agent_of(gym("diffusion_bc", MAZE))
    rng = np.random.default_rng(0)
    like = jax.eval_shape(agent.policy_net, jax.random.key(0)).frozen()
    net = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), like)
    obs, chunks = np.float32(rng.normal(size=(5, 4))), np.float32(rng.uniform(-1, 1, (5, 4, 2)))

    def gradient(obs, chunks, copies):
        return jax.grad(lambda net: agent.denoising_loss(net, obs, chunks, jax.random.key(1), copies).mean())(
            net
        ).params

    shared, repeated = jax.jit(lambda: (gradient(obs, chunks, 3), gradient(obs.repeat(3, 0), chunks.repeat(3, 0), 1)))()
    assert np.abs(shared["encoder/Dense_0/kernel"]).max() > 1e-3
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6), shared, repeated)


class Own(nnx.Module):
    def __init__(self, numbers, features, rngs):
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.layer = nnx.Linear(numbers + features + 1, numbers, rngs=rngs)

    def __call__(self, x, time, features):
        inputs = jnp.concatenate([x.reshape(len(x), -1), time[:, None], self.dropout(features)], -1)
        return self.layer(inputs).reshape(x.shape)


def own(shape, features, rngs):
    return Own(shape[0] * shape[1], features, rngs)


def test_an_own_denoiser_is_cloned_tuned_resumed_within_a_chunk_and_exported(tmp_path):
    row = {"observations": np.eye(4).tolist(), "actions": [[1, 0], [0, 1], [1, 1]], "rewards": [0, 0, 1]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row | {"terminated": True}))
    changes = {"data.path": str(tmp_path / "a.jsonl"), "model.chunk": 3, "seeds": 2, "steps": 2, "checkpoint.every": 1}
    config = override(rljax.control_config("diffusion_ppo,smoke", denoiser=own), MAZE | changes)
    whole = rljax.train(config, tmp_path / "whole").train.arrays
    assert (whole.envs.memory.taken == 2).all()
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    shutil.rmtree(tmp_path / "broken/checkpoints/2")
    resumed = rljax.train(config, tmp_path / "broken").train.arrays
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(resumed), jax.tree.leaves(whole))
    assert untimed(tmp_path / "broken") == untimed(tmp_path / "whole") and lines(tmp_path / "whole")[-1]["kl"] > 0

    cloning = Stage.of(config.needs.base)({"config": config})
    clone = rljax.runtime.load_agent(tmp_path / "whole/base", config=cloning, seed=1)
    kernel = "denoiser/layer/kernel"
    cloned = clone._acting.restored.arrays.agent["actor"].params[kernel]
    np.testing.assert_array_equal(whole.agent["base"].params[kernel][1], cloned)
    assert 0 < np.abs(whole.agent["actor"].params[kernel][1] - cloned).max() < 0.01

    rljax.runtime.load_agent(tmp_path / "whole", config=config).export(tmp_path / "exported")
    exported = runpy.run_path(str(tmp_path / "exported/agent_usage.py"))
    memory, actions = exported["first_memory"](), []
    for time in range(4):
        action, memory = exported["act"](np.zeros(4, np.float32), memory=memory, key=np.uint32([0, time]))
        actions.append(action)
        if time == 0:
            (chunk,) = (array[0] for array in memory if array.ndim == 3)
    np.testing.assert_allclose(actions[:3], chunk, atol=1e-6)
    assert gymnasium.spaces.Box(-1, 1, (4, 2)).contains(np.array(actions))

    other = override(config, {"needs.base.path": str(tmp_path / "whole/base"), "model.chunk": 2})
    with pytest.raises(UsageError, match=r"has model\.chunk=3"):
        rljax.train(other, tmp_path / "other")
    changes |= {"needs.base.path": str(tmp_path / "whole/base"), "recipe.agent.critics": 2}
    with pytest.raises(UsageError, match=r"takes its actor, critic, value from needs\.base.*has no critic"):
        rljax.train(override(rljax.control_config("pa_rl,smoke", denoiser=own), MAZE | changes), tmp_path / "third")


def test_a_method_that_finetunes_first_learns_offline_and_pa_rl_clones_before_that():
    def base_of(config):
        return Stage.of(config.needs.base)({"config": config})

    offline = base_of(gym("pa_rl", MAZE | {"needs.base.steps": 7, "model.chunk": 2, "init_from": "elsewhere"}))
    assert (agent_of(offline).online, offline.steps, offline.init_from) == (False, 7, "")
    cloning = base_of(offline)
    assert (cloning.recipe.agent.fn, cloning.model.chunk, cloning.steps) == (rljax.recipes.control.DiffusionBC, 2, 3)
    for method, needs_base in (("cql", False), ("cal_ql", True)):
        config = gym(method, MAZE)
        assert config.recipe.learner(config).uses("base") is needs_base


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counting(Wrapper):
    def init(self, key, returns):
        return super().init(key, returns) | {"rounds": jnp.zeros(())}

    def learn(self, state, experience, key):
        state, report = super().learn(state, experience, key)
        return state | {"rounds": state["rounds"] + 1}, report


def test_critics_go_online_with_their_wrappers_and_only_on_their_own_rewards(tmp_path):
    config = gym("cal_ql", MAZE | {"steps": 0, "needs.base.steps": 1})
    config.recipe.wrappers = {"counting": rljax.bind(Counting)}
    state = rljax.train(config, tmp_path / "run")
    assert state.train.arrays.agent["rounds"].tolist() == [config.rollout.rounds]
    scaled = {"needs.base.path": str(tmp_path / "run/base"), "needs.episodes.path": str(tmp_path / "run/episodes")}
    with pytest.raises(UsageError, match="reward_scale"):
        rljax.train(override(config, scaled | {"recipe.agent.reward_scale": 10.0}), tmp_path / "scaled")


def test_a_potential_is_refused_where_whole_chunks_are_discounted():
    config = gym("diffusion_ppo", MAZE)
    config.env.potential = rljax.bind(lambda obs: 0.0)
    with pytest.raises(UsageError, match="discounts whole chunks"):
        agent_of(config)
    assert agent_of(override(config, {"recipe.agent.executed": 1})).executed == 1


@pytest.mark.parametrize(
    ("method", "changes", "words"),
    [
        ("diffusion_bc", {"model.chunk": 0}, "model.chunk must be at least 1"),
        ("diffusion_bc", {"model.process": "flows"}, "model.process"),
        ("diffusion_bc", {"model.denoiser": "unet"}, "model.denoiser"),
        ("diffusion_bc", {"recipe.agent.executed": 5}, "at most model.chunk"),
        ("diffusion_ppo", {"recipe.agent.tuned_steps": 4}, "at most model.denoising_steps"),
        ("diffusion_ppo", {"rollout.length": 3}, "must hold a chunk's 4 actions"),
        ("expo", {"recipe.agent.capacity": 3}, "must hold a round's"),
        ("pa_rl", {"recipe.agent.kept": 4}, "at most recipe.agent.samples"),
        ("pa_rl", {"recipe.agent.evaluation": "cql"}, "recipe.agent.evaluation"),
        ("cal_ql", {"recipe.agent.gamma": 1.0}, "gamma below 1"),
        ("cal_ql", {"normalize.rewards": True}, "Turn off normalize.rewards"),
    ],
)
def test_settings_that_cannot_work_are_refused(method, changes, words):
    with pytest.raises(UsageError, match=words):
        agent_of(gym(method, MAZE | changes))


def test_a_denoiser_is_a_function_for_a_method_that_has_one():
    with pytest.raises(UsageError, match="SAC has no denoiser"):
        rljax.control_config("sac", denoiser=own)
    with pytest.raises(UsageError, match="must be a function"):
        rljax.control_config("expo", denoiser=Own)
