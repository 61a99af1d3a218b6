"""Goals in the observation: an environment's own rules for them, hindsight, and the methods that draw goals."""

import dataclasses
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import rljax
from rljax import UsageError
from rljax.control import ActionSpec, ArraySpec, Experience, LearnedReward, Replay, Replaying, Spec, Transitions
from rljax.control._frames import FrameStack
from rljax.control._scales import Scales
from rljax.control.goals import Futures, GoalRules, Hindsight, action_free_value_loss
from rljax.control.mazes import PointMaze
from rljax.control.simulators import _goal_rules
from rljax.control.simulators._spaces import ObservationEncoder
from rljax.control.specs import ActionPart
from rljax.control.successors import forward_backward_loss, implied_rewards, orthonormality_loss
from rljax.recipes.control import goals as methods

KEY = jax.random.key(0)
ONE = ArraySpec((1,))
# Each step pays the goal that it asked for, plus 100 if it is reached, which ends the episode.
RULES = GoalRules(
    (1,),
    lambda achieved, desired, info: (desired + 100 * (achieved == desired))[:, 0],
    lambda achieved, desired, info: (achieved == desired)[:, 0],
)
SPEC = Spec(
    {"achieved_goal": ONE, "desired_goal": ONE}, ActionSpec.of(ActionPart(-np.ones(1), np.ones(1))), goals=RULES
)


def ring(frames=1):
    """Step t goes from t to t + 1. Step 2 reaches its goal and step 4 crashes. 5 and 6 wrap round, unfinished."""
    time = np.arange(7, dtype=np.float32)[:, None]
    goal = np.where(time <= 2, 3.0, 50.0).astype(np.float32)

    def observed(place):
        stacked = np.stack([place - age for age in reversed(range(frames))], 2) if frames > 1 else place
        return {"achieved_goal": stacked[..., None], "desired_goal": (0 * stacked.T + goal.T).T[..., None]}

    reward = goal + 100 * (time == 2)
    flags = ((time == 2) | (time == 4), time < 0, time >= 0)
    steps = Transitions(observed(time), time[..., None], reward, observed(time + 1), *flags, {})
    stored = jax.tree.map(lambda array: array[[6, 1, 2, 3, 4, 5]].swapaxes(0, 1), steps)
    return Replay(stored, np.array([1]), np.array([6]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drawing(Replaying):
    """Its state is the batch that it last drew."""

    batch: int = 400

    def learn(self, state, experience, key):
        return {"batch": self.sample(experience, key)}, {}


def drawn(agent, replay, **parts):
    """Each distinct sample's step, goal, reward and discount, and how often it came."""

    @jax.jit
    def draw(replay):
        experience = Experience(None, (), replay, None, None, 0, None, Scales(None, None), 0.5, lambda each, _: each)
        state = {"inner": {"inner": {}, "model": ()}, "model": ()}
        return agent.learn(state, dataclasses.replace(experience, **parts), KEY)[0]

    state = jax.device_get(draw(replay))
    batch = state["inner"].get("inner", state["inner"])["batch"]
    goals = batch.obs["desired_goal"].reshape(400, -1)
    assert (goals == batch.next_obs["desired_goal"].reshape(400, -1)).all() and (goals == goals[:, :1]).all()
    found = np.stack([batch.action[:, 0], goals[:, 0], batch.reward, batch.extras["discount"]], 1)
    rows, counts = np.unique(found, axis=0, return_counts=True)
    return rows.tolist(), counts


def test_future_goals_come_from_the_same_episode_with_the_environments_rewards_and_endings():
    spec = FrameStack(2).spec(SPEC)
    rows, _ = drawn(Hindsight(spec, None, inner=Drawing(spec, None, n_steps=2), share=1.0), ring(frames=2))
    assert rows == [
        [1, 2, 102, 0],  # the window ends at its new goal
        [1, 3, 3 + 103 / 2, 0],
        [2, 3, 103, 0],
        [3, 4, 104, 0],
        [3, 5, 5 + 105 / 2, 0],
        [4, 5, 105, 0],
        [5, 6, 106, 0],
        [5, 7, 7 + 107 / 2, 0],
        [6, 7, 107, 0],
    ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Elsewhere(Hindsight):
    def goals(self, source, slots, key):
        return jnp.full((len(slots), 1), 20.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoalBonus(LearnedReward):
    env_weight: float = 1.0

    def reward(self, model, steps):
        return 10 * steps.obs["desired_goal"][..., 0]


def test_only_an_end_at_the_old_goal_bootstraps_and_a_learned_reward_stacks_in_either_order():
    def shaped(steps):
        return steps._replace(reward=steps.reward + 1)

    method = Drawing(SPEC, None)
    inside = Elsewhere(SPEC, None, inner=GoalBonus(SPEC, None, inner=method), share=1.0)
    outside = GoalBonus(SPEC, None, inner=Elsewhere(SPEC, None, inner=method, share=1.0))
    for agent in (inside, outside):
        rows, _ = drawn(agent, ring(), shaped=shaped)
        assert rows == [[step, 20, 221, 0 if step == 4 else 0.5] for step in range(1, 7)]


def test_a_share_keeps_its_goal_and_the_final_strategy_takes_the_last_state():
    rows, counts = drawn(Hindsight(SPEC, None, inner=Drawing(SPEC, None), strategy="final"), ring())
    later = {(step, goal): count for (step, goal, _, _), count in zip(rows, counts, strict=True) if step > 2}
    assert set(later) == {(3, 5), (4, 5), (5, 7), (6, 7), (3, 50), (4, 50), (5, 50), (6, 50)}
    kept = sum(count for (_, goal), count in later.items() if goal == 50)
    assert kept / sum(later.values()) == pytest.approx(0.2, abs=0.07)


def test_the_steps_left_agree_with_a_slow_loop():
    random = np.random.default_rng(0)
    ended = random.random((2, 150)) < 0.015
    steps = Transitions(*[ended] * 7, {})._replace(terminated=ended & (np.arange(150) % 2 == 0))
    steps = steps._replace(truncated=ended & ~steps.terminated)
    newest = (39, 149)
    replay = Replay(steps, np.array([40, 0]), np.array([150, 150]))
    expected = []
    for env, place in np.ndindex(2, 150):
        left = 0
        while not ended[env, (place + left) % 150] and (place + left) % 150 != newest[env]:
            left += 1
        expected.append(left)
    assert max(expected) > 64
    assert jax.jit(Replay.steps_left)(replay, np.arange(300)).tolist() == expected


def test_the_mazes_rules_for_goals_are_those_of_its_steps():
    maze = PointMaze(layout="SGK", observation="goals", stride=0.4)  # the goal is passed before the key is held

    def step(state, _):
        result = maze.step(state, maze.expert(maze.state_of(maze.observe(state))))
        obs = maze.observe(result.state)
        goals = (obs["achieved_goal"], obs["desired_goal"])
        is_near = maze.reached(result.state.position, state.goal)
        computed = (maze.compute_reward(*goals), maze.compute_terminated(*goals))
        return result.state, ((result.reward, result.terminated), computed, is_near)

    _, (given, computed, is_near) = jax.jit(lambda: jax.lax.scan(step, maze.reset(KEY), length=9))()
    np.testing.assert_array_equal(computed, given)
    assert 0 < np.sum(given[0]) < np.sum(is_near)


class Line(gymnasium.Env):
    """Like the mazes of Gymnasium-Robotics, its `compute_terminated` gives one flag for a whole batch."""

    observation_space = spaces.Dict(achieved_goal=spaces.Box(-9, 9, (1,)), desired_goal=spaces.Box(-9, 9, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1) - info["effort"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


def rules_of(env):
    return _goal_rules.of_gymnasium("Line", env, ObservationEncoder("Line", env.observation_space))


def test_a_gymnasium_environments_own_methods_are_called_for_each_seed_and_step():
    rules = rules_of(gymnasium.wrappers.TimeLimit(Line(), 5))
    achieved = np.arange(4, dtype=np.float32).reshape(2, 2, 1)

    def both(achieved):
        arguments = (achieved, jnp.ones((2, 1)), {"effort": jnp.array([0.0, 10.0])})
        return rules.reward(*arguments), rules.terminated(*arguments)

    reward, terminated = jax.jit(jax.vmap(both))(achieved)
    assert reward.tolist() == [[-1, -10], [-1, -12]]
    assert terminated.tolist() == [[False, True], [False, False]]


def doubled_line():
    return gymnasium.wrappers.TransformReward(Line(), lambda reward: 2 * reward)


MAZE = {"env.name": "point_maze", "env.args.observation": "goals"}


@pytest.mark.parametrize(
    ("method", "parts", "message"),
    [
        ("ppo", dict(settings=MAZE), "only from its latest steps"),
        ("decision_transformer", dict(settings=MAZE), "reads the returns"),
        ("gciql", dict(), "draws its own goals"),
        ("sac", dict(settings={"env.name": "point_maze"}), "env.args.observation=goals"),
        ("sac", dict(env=Line), r"reads info\['effort'\]"),
        ("sac", dict(env=doubled_line), "inside TransformReward"),
    ],
)
def test_hindsight_refuses_what_it_cannot_relabel(method, parts, message):
    config = rljax.control_config(f"{method},her,smoke", **parts)
    with pytest.raises(UsageError, match=message):
        config.recipe.learner(config)


def test_hindsight_takes_an_agent_that_merely_has_a_setting_named_context():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class WithContext(rljax.recipes.control.SAC):
        context: int = 4

    config = rljax.control_config("sac,her,smoke", agent=WithContext, settings=MAZE)
    assert config.recipe.learner(config).agent.inner.context == 4


# The offline methods. Tables and formulas stand in for their networks.


def offline(data):
    return Experience(None, (), None, data, None, 0, None, Scales(None, None), 0.5, lambda each, _: each)


def distinct(*columns):
    return np.unique(np.stack([np.ravel(column) for column in columns], 1), axis=0).tolist()


class Table:
    """Stands in for a Net. Its update returns the loss, and changes nothing."""

    def __init__(self, own, target=None):
        self.own = own
        self.target = target

    def __call__(self, *inputs):
        return self.own(*inputs)

    def descend(self, loss, optimizer):
        value, report = loss(self)
        return self, report | {"loss": value}

    def followed(self, share):
        return self


def test_gciql_draws_goals_in_their_shares_and_pays_only_for_the_present_state():
    agent = methods.GCIQL(SPEC, None, batch=2000, gamma=0.5, random_goals=0.0)
    batch = jax.device_get(jax.jit(lambda data: agent.sample(offline(data), KEY))(ring()))
    step = batch.action[:, 0]
    ahead = batch.obs["desired_goal"][:, 0] - step
    expected = [[start, gap] for start in range(1, 7) for gap in range(3 if start % 2 else 2)]
    assert distinct(step, ahead) == expected
    assert distinct(ahead, batch.reward, batch.extras["discount"]) == [[0, 0, 0], [1, -1, 0.5], [2, -1, 0.5]]
    np.testing.assert_allclose(np.bincount(ahead[step % 2 == 1].astype(int)) / 1000, [0.2, 0.4, 0.4], atol=0.06)


def test_the_target_values_decide_on_which_side_of_the_expectile_a_step_counts():
    # The targets are -2 and -3, and then 0 at the goal. The least is under the first mean and over the second.
    losses = action_free_value_loss(
        [[-5.0, 1.0], [-5.0, 2.0]], [[-2.0, -1.0], [-3.0, 0.0]], [[-2.0, -2.0], [-4.0, -4.0]], [False, True],
        gamma=0.5, expectile=0.75,
    )  # fmt: skip
    assert losses.tolist() == [0.25 * (9 + 4), 0.75 * (1 + 4)]


def walks(*episodes):
    """Recorded episodes on a line, each given by its places. An action is the place that it is taken in."""
    before = np.concatenate([places[:-1] for places in episodes], dtype=np.float32)[None, :, None]
    after = np.concatenate([places[1:] for places in episodes], dtype=np.float32)[None, :, None]
    is_last = np.concatenate([np.arange(len(places) - 1) == len(places) - 2 for places in episodes])[None]
    obs, next_obs = ({"achieved_goal": places, "desired_goal": 0 * places} for places in (before, after))
    steps = Transitions(obs, before, before[..., 0], next_obs, is_last & False, is_last, is_last | True, {})
    return jax.tree.map(jnp.asarray, Replay(steps, np.array([0]), np.array([is_last.size])))


def first_steps(data, count=1):
    steps = data.at(jnp.zeros(count, int))._replace(extras={"slot": jnp.zeros(count, int)})
    return Futures(steps, data.steps_left(steps.extras["slot"]) + 1, offline(data), RULES)


def test_an_option_is_one_step_of_otas_upper_value_and_ends_at_the_goal():
    def value(obs):  # minus the distance
        return -jnp.abs(obs["desired_goal"] - obs["achieved_goal"]).T, None

    @jax.jit
    def losses(data, ahead):
        class Aimed(methods.OTA):
            def value_goals(self, futures, key):
                return futures.goal(ahead), ahead

        agent = Aimed(SPEC, None, gamma=0.5, expectile=0.5, option_steps=4)
        state = {"value": Table(value, value), "option_value": Table(value, value)}
        _, reports = agent._update_values(state, first_steps(data), KEY)
        return reports["value"]["loss"], reports["option_value"]["loss"]

    data = walks(range(9))
    assert np.array(losses(data, np.array([8]))).tolist() == [(8 - 1 - 7 / 2) ** 2 / 2, (8 - 1 - 4 / 2) ** 2 / 2]
    assert np.array(losses(data, np.array([3]))).tolist() == [(3 - 1 - 2 / 2) ** 2 / 2, (3 - 1) ** 2 / 2]


@pytest.mark.parametrize("method", [methods.HIQL, methods.HILP])
def test_a_goals_value_is_backed_up_from_the_target_network(method):
    # The goal is 8 away. The target network knows each distance, and the trained one gives a quarter of it.
    class Aimed(method):
        def futures(self, experience, key, count):
            return first_steps(experience.data)

        def value_goals(self, futures, key):
            return futures.goal(jnp.array([8])), jnp.array([8])

    def value(scale):
        return lambda obs: (-scale * jnp.abs(obs["desired_goal"] - obs["achieved_goal"]).T, None)

    @jax.jit
    def report(data):
        if method is methods.HIQL:
            agent = Aimed(SPEC, None, gamma=0.5, expectile=0.75)
            return agent._backed_up(Table(value(0.25), value(1)), first_steps(data), KEY, 1)[1]
        embedding = Table(lambda places: places[None] / 4, lambda places: places[None])
        agent = Aimed(SPEC, None, gamma=0.5, embedding_expectile=0.75)
        return agent._update_embedding(embedding, offline(data), KEY)[1]

    # The target, -1 - 7 / 2, has the expectile's weight: it is above the target network's -8, though below -2.
    assert report(walks(range(9)))["loss"] == pytest.approx(0.75 * (4.5 - 2) ** 2)


def test_hiqls_policies_imitate_the_subgoal_and_the_action_by_the_rise_in_value():
    def value(obs):  # the code of a goal is its place
        return -jnp.abs(obs["desired_goal"] - obs["achieved_goal"]).T, obs["desired_goal"]

    def actor(obs, codes):
        return SimpleNamespace(logprob=lambda action: -codes[:, 0], entropy=lambda: jnp.zeros(1))

    @jax.jit
    def losses(data):
        agent = methods.HIQL(SPEC, None, subgoal_steps=1, beta=np.log(2))
        state = {"value": Table(value), "upper": Table(lambda obs: obs["achieved_goal"]), "actor": Table(actor)}
        futures = first_steps(data, 8)
        return agent._update_upper(state, futures, KEY)[1]["loss"], agent._update_lower(state, futures)[1]["loss"]

    # The subgoal is 3, and it is 3 nearer to every goal than the start is.
    np.testing.assert_allclose(losses(walks([0, 3, 4, 5])), [2**3 * 3**2 / 2, 2**3 * 3], rtol=1e-5)


def test_hilp_pays_for_the_move_along_a_direction():
    def embedding(places):
        return jnp.stack([jnp.concatenate([places, -2 * places], -1)] * 2)

    agent = methods.HILP(SPEC, None, embedding_size=2)
    steps = jax.device_get(jax.jit(lambda steps: agent._directed(embedding, KEY, steps))(walks([0, 3, 2]).steps))
    directions = steps.obs["desired_goal"][0]
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(steps.reward[0], (directions * [[3, -6], [-1, 2]]).sum(1), rtol=1e-5)


def test_stitching_takes_goals_only_from_episodes_that_pass_through_the_waypoints_cluster():
    agent = methods.StitchedGCBC(SPEC, None, batch=200, clusters=6, stitched=1.0)

    @jax.jit
    def stitched(data):
        state = agent.with_data({}, data)  # as many clusters as states
        return agent.goals(state, first_steps(data, 200), KEY)

    assert distinct(stitched(walks([75, 10], [30, 20, 10, 40], [70, 80, 90]))) == [[10], [40]]


def test_td3s_target_is_the_least_critics_at_an_action_with_clipped_noise():
    agent = methods.TD3(SPEC, None, target_noise=1e6, noise_limit=0.5)
    state = {
        "actor": Table(None, lambda obs: jnp.arctanh(obs)),
        "critic": Table(None, lambda obs, action: jnp.stack([action + 1, action])),
    }
    batch = SimpleNamespace(next_obs=np.full((20, 1), 0.75), reward=np.ones(20), extras={"discount": np.full(20, 0.5)})
    targets = jax.jit(lambda: agent.targets(state, batch, KEY))()
    np.testing.assert_allclose(np.unique(targets), [1 + 0.25 / 2, 1 + 1 / 2], rtol=1e-5)


def test_the_forward_backward_loss_is_least_at_the_discounted_visits():
    # In a cycle of N states, state j is the k-th to follow state i with the weight N * gamma ** (k - 1), over and over.
    count = 4
    later = (np.arange(count) - np.arange(count)[:, None]) % count  # column j is the state after j
    visits = count * 0.5**later / (1 - 0.5**count)
    # Each transition comes many times, since the loss leaves out a transition's pairing with itself.
    rows = np.arange(200) % count
    next_measures = visits[(rows + 1) % count][None, :, rows]

    def loss(table):
        return forward_backward_loss(table[rows][None, :, rows], next_measures, np.full(200, 0.5))

    gradient = jax.jit(jax.grad(loss))
    assert np.abs(gradient(visits)).max() < 0.01 < gradient(visits + 1).min()


def test_orthonormality_and_implied_rewards_agree_with_their_definitions():
    random = np.random.default_rng(0)
    backward = random.normal(size=(9, 3))
    rewards = backward @ [1.0, -2.0, 0.5]
    tasks = np.tile(rewards @ backward / 9, (9, 1))
    loss, implied = jax.jit(lambda: (orthonormality_loss(backward), implied_rewards(backward, tasks)))()
    pairs = [(backward[i] @ backward[j]) ** 2 for i in range(9) for j in range(9) if i != j]
    assert loss == pytest.approx(np.mean(pairs) - 2 * np.square(backward).sum(1).mean(), rel=1e-4)
    np.testing.assert_allclose(implied, rewards, atol=0.01)


def test_breeze_imitates_by_the_advantage_and_acts_on_its_best_sample():
    class Listed(methods.BREEZE):
        def proposals(self, net, obs, key, count=1):
            return jnp.array([0.1, -0.7, 0.4]).reshape(1, 3, 1, 1)

        def denoising_loss(self, net, obs, chunks, key, copies=1):
            return jnp.ones(1)

    def representation(*inputs):  # B is the place, and F is the action
        return inputs[0] if len(inputs) == 1 else jnp.stack([inputs[1]] * 2)

    agent = Listed(SPEC, None, task_size=1, samples=3, beta=np.log(2), expectile=0.75)
    value = Table(lambda obs, tasks: jnp.ones((1, 1)))
    state = {"representation": Table(representation), "value": value, "actor": Table(None)}

    @jax.jit
    def results(data):
        seen = SimpleNamespace(obs={"achieved_goal": jnp.zeros((1, 1)), "desired_goal": -jnp.ones((1, 1))})
        action, _, _ = agent.act(state, (), seen, KEY, False)
        _, reports = agent.improve(state, first_steps(data).steps, jnp.full((1, 1), 6.0), offline(data), KEY)
        return action[0, 0], reports["value"]["loss"], reports["actor"]["loss"]

    np.testing.assert_allclose(results(walks([0.5, 1])), [-0.7, 0.75 * (3 - 1) ** 2, 2 ** (3 - 1)], rtol=1e-5)


def test_forward_backward_hides_the_recorded_goal_and_bootstraps_where_it_was_reached():
    before, after = ({"achieved_goal": np.full((2, 1), place), "desired_goal": np.full((2, 1), 3)} for place in (2, 3))
    batch = Transitions(before, None, None, after, None, None, None, {"discount": np.array([0, 0.5])})
    hidden = jax.jit(methods.ForwardBackward(SPEC, None, batch=2, gamma=0.5)._without_goals)(batch)
    assert hidden.extras["discount"].tolist() == [0.5, 0.5]
    assert distinct(hidden.obs["achieved_goal"], hidden.obs["desired_goal"]) == [[2, 0]]
    assert distinct(hidden.next_obs["achieved_goal"], hidden.next_obs["desired_goal"]) == [[3, 0]]


def test_breeze_draws_f_towards_the_implied_reward_and_the_next_states_value():
    agent = methods.BREEZE(SPEC, None, task_size=1, value_weight=2.0)
    places = np.float32([[1], [4], [6]])
    batch = Transitions(places[:2], None, None, places[1:], None, None, None, {"discount": np.float32([0.5, 0])})
    state = {"value": lambda obs, tasks: obs}
    tasks, backward = np.float32([[[2], [3]], [[1], [-1]]])
    forward = np.float32([[[1], [1]], [[2], [0]]])
    # The implied rewards are 2 and -3, so the targets are 4 and -3. F's two estimates give (2, 3) and (4, 0).
    loss = jax.jit(lambda: agent.regularizer(state, batch, tasks, forward, backward))()
    assert loss == pytest.approx(2 * (4 + 36 + 0 + 9) / 4, rel=1e-3)


def test_breeze_takes_a_recorded_next_action_only_from_the_same_episode():
    class Mirrored(methods.BREEZE):
        def proposals(self, net, obs, key, count=1):
            return -obs[0]["achieved_goal"][:, None, None]

    agent = Mirrored(SPEC, None, batch=3, task_size=1, recorded_actions=1.0)

    @jax.jit
    def next_actions(data):
        batch = data.at(jnp.arange(3))._replace(extras={"slot": jnp.arange(3)})
        return agent.next_actions({"actor": Table(None)}, batch, jnp.ones((3, 1)), offline(data), KEY)

    np.testing.assert_allclose(next_actions(walks([0.1, 0.2, 0.3], [0.7, 0.8]))[:, 0], [0.2, -0.3, -0.8], rtol=1e-5)


def test_implied_rewards_need_no_more_states_than_a_task_has_numbers():
    random = np.random.default_rng(0)
    backward = random.normal(size=(16, 50))
    rewards = random.normal(size=16)
    tasks = np.tile(rewards @ backward / 16, (16, 1))
    np.testing.assert_allclose(jax.jit(implied_rewards)(backward, tasks), rewards, atol=0.02)
