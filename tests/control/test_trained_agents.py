"""Trained agents outside their runs: loaded, stepped by hand, and exported."""

import dataclasses
import json
import pathlib
import pickle
import re
import shutil
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import lines, run

import rljax
from rljax import UsageError, control
from rljax.cli import main
from rljax.control.simulators._descriptions import describe, described
from rljax.runtime import load_agent

MANUAL = pathlib.Path(__file__).parents[2] / "docs/using-agents.md"
STORED = pathlib.Path(__file__).parents[1] / "stored/format_1"


def played(agent, env, seed):
    """The return of an episode, stepped by hand."""
    observation, _ = env.reset(seed=seed)
    agent.reset()
    rewards = []
    while True:
        action = agent(observation, rewards[-1] if rewards else None)
        assert env.action_space.contains(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        rewards.append(reward)
        if terminated or truncated:
            return sum(rewards)


def evaluated(workdir, folder, *flags):
    main(["eval", f"--workdir={workdir}", f"--record={folder}/episodes.jsonl", *flags])
    return lines(folder, "episodes.jsonl")


@pytest.fixture
def pendulum(two_seeds):
    return two_seeds[0]


class Shop(gymnasium.Env):
    """It has every kind of space, in an order that sorting would change, and pays for each part of an action."""

    observation_space = spaces.Dict(
        window=spaces.Box(0, 255, (28, 28), np.uint8),
        till=spaces.Tuple([spaces.Discrete(5, start=1), spaces.Box(-9, 9, (2,), np.float64)]),
    )
    action_space = spaces.Dict(price=spaces.Box(10, 30, (2,)), open=spaces.Discrete(3, start=-1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = float(action["price"] @ [1, 0.1] + action["open"])
        return self.observe(), reward, self.np_random.random() < 0.1, False, {}

    def observe(self):
        draw = self.np_random
        window = np.full((28, 28), draw.integers(256), np.uint8)
        return {"window": window, "till": (int(draw.integers(1, 6)), draw.normal(size=2))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keeper(control.Agent):
    """Its action depends on its weights, on each frame of each array, on the last reward and on its memory."""

    action_kinds = control.ACTION_KINDS
    online = False

    def init(self, key, returns):
        return {"weights": jax.random.normal(key, (2,))}

    def first_memory(self, count):
        return {"takings": jnp.ones(count)}

    def act(self, state, memory, seen, key, explore):
        takings = memory["takings"] + seen.reward / 100
        frames = [array.reshape(len(array), 2, -1) for array in jax.tree.leaves(seen.obs)]
        by_frame = sum((array * np.linspace(1, 2, array.shape[-1])).mean(-1) for array in frames)
        numbers = jnp.sin(by_frame * state["weights"] + takings[:, None])
        choices = jax.random.randint(key, (len(takings), 1), 0, 3) if explore else numbers.argmax(-1, keepdims=True)
        return {"choices": choices, "numbers": numbers}, {"takings": takings}, {}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A run that was started from Python, and its config."""
    workdir = tmp_path_factory.mktemp("shop")
    config = rljax.control_config("smoke", agent=Keeper, env=Shop)
    config = rljax.config.override(config, {"steps": 0, "env.frames": 2, "normalize.observations": False})
    rljax.train(config, workdir)
    return workdir, config


@pytest.mark.newest
def test_stepped_by_hand_in_gymnasium_each_seed_earns_what_eval_reports(pendulum, tmp_path, capsys):
    episodes = evaluated(pendulum, tmp_path, "--config.env.name=gymnasium:Pendulum-v1")
    reported = json.loads(capsys.readouterr().out)
    env = gymnasium.make("Pendulum-v1", max_episode_steps=12)
    for seed in (0, 1):
        agent = load_agent(pendulum, seed=seed)
        own = [episode for episode in episodes if episode["seed"] == seed]
        returns = [played(agent, env, episode["reset_seed"]) for episode in own]
        assert returns == pytest.approx([episode["reward"] for episode in own], rel=1e-6)
        assert np.mean(returns) == pytest.approx(reported[f"seed_{seed}"], rel=1e-6)
        # So little training moves the return only a little, but the actions show a missing scale.
        actions = [agent(observation) for observation in own[0]["observations"][:-1]]
        np.testing.assert_allclose(actions, own[0]["actions"], atol=1e-6)
    assert load_agent(pendulum, 2, seed=1)([1, 0, 2]) != agent([1, 0, 2])
    with pytest.raises(UsageError, match="seeds 0 to 1"):
        load_agent(pendulum, seed=2)


def test_the_manuals_loop_earns_an_evaluated_episodes_return(pendulum, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    episode = evaluated(pendulum, tmp_path, "--config.env.name=gymnasium:Pendulum-v1", "--config.env.max_steps=0")[1]
    assert episode["length"] == 200
    assert names["play"](pendulum, "Pendulum-v1", episode["reset_seed"]) == pytest.approx(episode["reward"], rel=1e-4)


def test_the_guides_first_loop_plays_a_whole_episode(pendulum):
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL.with_name("control.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("runs/cartpole", str(pendulum)).replace("CartPole-v1", "Pendulum-v1"), names)
    assert names["total"] == pytest.approx(played(names["agent"], names["env"], seed=0))


def test_an_agent_of_ones_own_keeps_its_frames_and_memory_and_reads_rewards(shop, messages):
    workdir, config = shop
    with pytest.raises(UsageError, match=r"load_agent\(workdir, config=config\)"):
        load_agent(workdir)
    agent = load_agent(workdir, config=config)
    episodes = lines(workdir, "samples.jsonl")
    env = gymnasium.wrappers.TimeLimit(Shop(), 12)
    returns = [played(agent, env, episode["reset_seed"]) for episode in episodes]
    assert len(returns) == 4 and returns == pytest.approx([episode["reward"] for episode in episodes], rel=1e-5)
    assert not any("reads rewards" in line for line in messages)
    agent(env.reset()[0])
    assert "reads rewards" in messages[-1]


def test_exploring_draws_anew_at_each_call_and_repeats_with_its_seed(pendulum):
    agent = load_agent(pendulum, explore=True)

    def draws(**seeding):
        agent.reset(**seeding)
        return [agent([1, 0, 0]).item() for _ in range(3)]

    first = draws(seed=5)
    assert len(set(first)) == 3 and draws() != first
    assert draws(seed=5) == first


def test_a_wrong_observation_is_refused_with_its_cause(shop, pendulum):
    agent = load_agent(shop[0], config=shop[1])
    right, info = Shop().reset(seed=0)
    cases = [
        ((right, info), "all that reset or step returned"),
        ({"window": right["window"]}, r"keys \['window', 'till'\], but it has \['window'\]"),
        (right | {"window": right["window"][None]}, r"\['window'\] has the shape \(1, 28, 28\).* one observation at"),
        (right | {"window": np.full((28, 28), 0.5)}, "whole numbers from 0 to 255"),
        (right | {"till": (0, [0, 0])}, r"\['till'\]\[0\] must have only whole numbers from 1 to 5"),
        (right | {"till": (1, [0, np.nan])}, "not finite"),
        (right | {"till": (1, None)}, "array of numbers"),
        (right | {"till": 1}, "tuple of 2 parts"),
    ]
    for observation, message in cases:
        with pytest.raises(UsageError, match=message):
            agent(observation)
    with pytest.raises(UsageError, match="reward must be one number"):
        agent(right, info)


def test_a_shipped_method_loads_without_the_code_that_a_strangers_workdir_names(pendulum, tmp_path):
    workdir = shutil.copytree(pendulum, tmp_path / "theirs")
    header = json.loads((workdir / "config.json").read_text())
    header["experiment"] = str(tmp_path / "absent.py")
    header["config"]["env"] |= {"name": "absent:make", "make": {"fn": "absent:make"}}
    (workdir / "config.json").write_text(json.dumps(header))
    assert load_agent(workdir)([1, 0, 2]) == load_agent(pendulum)([1, 0, 2]) != 0


def test_a_run_of_the_first_release_reads_a_dict_as_one_vector_when_loaded_and_exported(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(STORED / "inputs")
    workdir = shutil.copytree(STORED / "flattened", tmp_path / "run")
    with pytest.raises(UsageError, match="trust=True"):  # it has not recorded its spaces
        load_agent(workdir)
    agent = load_agent(workdir, trust=True)
    agent.export(tmp_path / "agent")
    exported = jax.export.deserialize((tmp_path / "agent/agent.jaxexport").read_bytes())
    episodes = evaluated(workdir, tmp_path, "--trust")
    env = gymnasium.make("signposts:Signposts-v0", max_episode_steps=12)
    for episode in episodes:
        observation, _ = env.reset(seed=episode["reset_seed"])
        for action in episode["actions"]:
            assert agent(observation) == exported.call(observation) == action
            observation = env.step(action)[0]


def test_a_residual_of_the_first_release_acts_with_its_base_as_in_evaluation(tmp_path):
    episode = evaluated(STORED / "residual", tmp_path)[0]
    agent = load_agent(STORED / "residual")
    actions = [agent(observation) for observation in episode["observations"][:-1]]
    np.testing.assert_allclose(actions, episode["actions"], atol=1e-6)
    assert np.ptp(actions) > 1e-3


WITHOUT_RLJAX = """
import pickle, runpy, sys
sys.modules.update(rljax=None, flax=None, gymnasium=None, optax=None)  # importing one now fails

class Replayed:
    def reset(self, seed):
        self.steps, self.actions = list(steps), []
        return self.steps.pop(0)[0], {}

    def step(self, action):
        self.actions.append(action)
        return *self.steps.pop(0), not self.steps, False, {}

for folder in sys.argv[1:]:
    steps = pickle.load(open(f"{folder}/steps", "rb"))
    env = Replayed()
    runpy.run_path(f"{folder}/agent_usage.py")["play"](env, 7)
    pickle.dump(env.actions, open(f"{folder}/actions", "wb"))
"""


def test_an_export_acts_the_same_where_rljax_cannot_be_imported(pendulum, shop, tmp_path, capsys):
    plain = tmp_path / "plain"
    load_agent(shop[0], config=shop[1], explore=True).export(plain)
    (plain / "notes.txt").write_text("mine")
    main(["export", f"--workdir={pendulum}", f"--output={plain}", "--step=2", "--seed=1", "--overwrite"])
    assert "from step 2 of 3: the agent of seed 1." in capsys.readouterr().err
    assert {path.name for path in plain.iterdir()} == {"agent.jaxexport", "agent.json", "agent_usage.py", "notes.txt"}
    assert jax.export.deserialize((plain / "agent.jaxexport").read_bytes()).platforms == ("cpu", "cuda", "tpu")
    keeper = load_agent(shop[0], config=shop[1])
    with pytest.raises(UsageError, match="not an empty folder"):
        keeper.export(plain)
    keeper.export(tmp_path / "keeper")

    expected = {}
    for folder, agent in ((plain, load_agent(pendulum, 2, seed=1)), (tmp_path / "keeper", keeper)):
        agent.observation_space.seed(0)
        steps = [(agent.observation_space.sample(), 10.0 * time) for time in range(5)]
        (folder / "steps").write_bytes(pickle.dumps(steps))
        expected[folder] = [agent(*step) for step in steps[:-1]]
    run([sys.executable, "-c", WITHOUT_RLJAX, *expected])
    for folder, actions in expected.items():
        found = pickle.loads((folder / "actions").read_bytes())
        jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-5), found, actions)


def test_a_space_is_the_same_after_it_has_been_through_json():
    bounded = spaces.Box(np.float32([-np.inf, 0.1]), np.float32([2, np.inf]))
    others = spaces.Tuple([bounded, spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]), spaces.MultiBinary(3)])
    for space in (Shop.observation_space, Shop.action_space, others):
        found = described(json.loads(json.dumps(describe(space), allow_nan=False)))
        assert found == space and list(found) == list(space)
    assert describe(spaces.Tuple([spaces.OneOf([bounded])])) is None
