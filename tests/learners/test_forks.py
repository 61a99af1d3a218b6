"""Forking episodes: their states, their caches, their batches, and best-first search. It runs docs/forks.md."""

import copy
import dataclasses
import functools
import itertools
import json
import math
import pathlib
import re
import types

import jax
import numpy as np
import pytest
from formulas import advantages, same, slope
from helpers import playing, tiny, untimed

import rljax
from rljax.cli import _search
from rljax.collection import fork_batch
from rljax.collection import forks as forks_module
from rljax.envs import Step
from rljax.envs._sharing import shared_part
from rljax.envs._workers import Workers
from rljax.evaluation import searching
from rljax.evaluation.by_set import SetScores
from rljax.learners import Forks, best_first, likelihood
from rljax.learners.state import ActorState
from rljax.recipes.agents import _toolchain, _trees
from rljax.sampling import Sampler, Samples
from rljax.sampling.forking import ForkingSession
from rljax.training import Objective

PAGE = (pathlib.Path(__file__).parents[2] / "docs/forks.md").read_text()
LOGPROBS = {"a": -0.5, "b": -1.0, "c": -2.0}


class Spelling:
    """Three letters end an episode, and "bca" solves it. A state is a handle to a list that steps change."""

    prompt = "Go."

    def __init__(self):
        self.open, self.names, self.most = {}, itertools.count(), 0

    def opened(self, letters):
        self.open[name := next(self.names)] = letters
        self.most = max(self.most, len(self.open))
        return name

    def reset(self, task, seed):
        return self.opened([]), ""

    def step(self, name, action):
        self.open[name].append(action)
        word = "".join(self.open[name])
        return Step(name, f"<{word}>", float(word == "bca"), len(word) == 3, legal=word != "ab", solved=word == "bca")

    def last_reward(self, name):
        return -float(len(self.open[name]))

    def close(self, name):
        del self.open[name]


class Copied(Spelling):
    def fork(self, name):
        return self.opened(list(self.open[name]))


def changed(env, **attributes):
    vars(env).update(attributes)
    return env


class Letters:
    """Stands in for the sampler. The replies to one prompt are "a", "b", "c", "a" and so on."""

    room, read = 5, 0

    def __init__(self, *_):
        self.letters = {}

    def keep_only(self, contexts):
        pass

    def __call__(self, prompts, keys, choices):
        letters = [next(self.letters.setdefault(tuple(x), itertools.cycle("abc"))) for x in prompts.values()]
        tokens = np.array([learner().policy.tokenizer.encode(x, add_special_tokens=False) for x in letters])
        scores = np.float32([[LOGPROBS[letter]] for letter in letters])
        return Samples(tokens, np.ones(len(tokens), int), np.ones(len(tokens), bool), scores, scores, scores)


@functools.cache
def learner():
    config = playing(env=Spelling, changes={"env.max_turns": 4, "correct.reward": "env", "correct.at": 1.0})
    del config.rewards["lower_case"]
    return config.recipe.learner(config)


@pytest.fixture
def scripted(monkeypatch):
    """Makes a rollout in an environment, and two tasks. Nothing runs a model."""
    monkeypatch.setattr(forks_module, "ForkingSession", Letters)

    def make(env, workers=0):
        rollout = learner().engine.rollout(learner().policy.model, ActorState(), jax.random.key(0), 0, 4)
        rollout.env = dataclasses.replace(rollout.env, env=env, workers=Workers(workers))
        return rollout, learner().source.tasks.first[:2]

    return make


def word(fork):
    return "".join(turn.action for turn in fork.path)


def flat(groups):
    return [item for group in groups for item in group]


@pytest.mark.parametrize("kind", [Spelling, Copied])
@pytest.mark.parametrize(("sessions", "workers", "keep"), [(999, 0, True), (999, 4, False), (5, 4, True), (1, 0, True)])
def test_each_fork_has_its_own_state_and_all_are_closed(scripted, kind, sessions, workers, keep):
    env = changed(kind(), sessions=sessions)
    rollout, tasks = scripted(env, workers)
    with Forks(rollout, tasks) as forks:
        firsts = flat(forks.expand(forks.roots, 2, keep=keep))
        seconds = flat(forks.expand(firsts, [3, 0, 1, 2], keep=keep))
        ends = forks.finish([*seconds, *firsts])
        assert all(fork.step.observation == f"<{word(fork)}>" for fork in [*firsts, *seconds, *ends])
        assert len(seconds) == 6 and all(end.finished and end.depth == 3 for end in ends)
    assert not env.open and env.most <= sessions
    assert bool(rollout.counts["env/replayed_steps"]) != (kind is Copied and sessions > 100 and keep)


def test_an_error_in_the_block_closes_every_fork(scripted):
    env = Copied()
    with pytest.raises(rljax.UsageError, match="is over cannot be continued"), Forks(*scripted(env)) as forks:
        forks.expand(forks.finish(forks.roots), 1)
    assert env.most > 2 and not env.open
    with pytest.raises(rljax.UsageError, match="inside `with Forks"):
        forks.expand(forks.roots, 1)


class Drifting(Spelling):
    def reset(self, task, seed):
        return (name := self.opened([])), f"Session {name}."


class Listed:
    def reset(self, task, seed):
        return {"board": [0]}, ""

    def step(self, state, action):
        return state, ".", 0.0, False


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Drifting(), "by replay: .* observation of its reset was 'Session 0.', and then .* fork\\(state\\)"),
        (changed(Listed(), fork=copy.copy), r"shares state\['board'\], a list"),
        (changed(Listed(), fork=lambda state: None), "must return the new state"),
        (changed(Spelling(), fork=lambda state: 1 / 0), "fork.state. failed. ZeroDivisionError"),
        (changed(Spelling(), fork=None), "forbids forking"),
    ],
)
def test_an_environment_that_cannot_be_forked_is_refused(scripted, env, message):
    with pytest.raises(rljax.UsageError, match=message), Forks(*scripted(env)) as forks:
        forks.expand(forks.roots, 2)
    assert not getattr(env, "open", None)


def test_only_what_could_change_counts_as_shared():
    client = types.SimpleNamespace(sockets=[])
    assert not shared_part((1, "a", (2,)), (1, "a", (2,))) and not shared_part([client], [client])
    assert shared_part(client, client) == "state, a SimpleNamespace"
    assert shared_part(client, copy.copy(client)) == "state.sockets, a list"
    state = (1, np.zeros(2))
    assert shared_part(state, state) == "state[1], a ndarray" and not shared_part(state, copy.deepcopy(state))


def test_an_outage_of_fork_leaves_the_row_out(scripted):
    def down(state):
        raise ConnectionError

    with Forks(*scripted(changed(Spelling(), fork=down))) as forks:
        batch = forks.batch([forks.finish(forks.expand(forks.roots[:1], 2, keep=False)[0][:1])])
    assert not batch.valid.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"search.methods": "beam"}, "takes single-turn tasks"),
        ({"search.methods": "best_first", "search.priority": lambda node: 0}, "Did you mean 'nodes'"),
        ({"search.methods": "best_first", "search.priority": lambda nodes, verifier: 0}, "give --verifier"),
        ({"search.methods": "best_first", "env.make.fn": None}, "needs an environment"),
        ({"rollout.carry_over": 1}, "cannot be carried over"),
    ],
)
def test_it_is_refused_at_set_up(changes, message):
    config = playing("portool", changes)
    if not config.env.make.fn:
        config.env.make = None
    with pytest.raises(rljax.UsageError, match=message):
        config.recipe.learner(config)


def test_sample_refuses_best_first():
    flags = dict.fromkeys(("budget", "width", "summary", "strength", "separator", "verifier", "base", "workdir"))
    with pytest.raises(rljax.UsageError, match="needs `rljax eval`"):
        _search.for_sampling(types.SimpleNamespace(search="best_first", samples=1, **flags), "")


def test_a_shared_turn_is_trained_on_once_or_in_each_row_as_the_collector_says(scripted):
    with Forks(*scripted(Copied())) as forks:
        (_, b), (lone, _) = forks.expand(forks.roots, 2)
        (written,) = forks.write([b], ["c"])
        groups = [[*forks.expand([written], 2)[0], b], [lone]]
        once, repeated = forks.batch(groups, shared="once"), forks.batch(groups, shared="each")
        with pytest.raises(rljax.UsageError, match="share a turn"):
            forks.batch(groups)
        assert not b.over and forks.expand([b], 1)

    def turns(batch):
        return [[row[mask].tolist() for row, mask in zip(*x, strict=True)] for x in zip(batch.turn_ids, batch.mask)]  # noqa: B905

    assert turns(once) == [[[0, 2], [2], []], [[0], [], []]]
    assert turns(repeated) == [[[0, 2], [0, 2], [0]], [[0], [], []]]
    first_is_invalid = repeated.replace(valid=repeated.valid & [False, True, True])
    assert turns(fork_batch.without_repeats(first_is_invalid))[0][1:] == [[0, 2], []]  # the next row has the turn
    np.testing.assert_array_equal(once.mask | once.extras["given"], repeated.mask | repeated.extras["given"])
    assert once.extras["fork_ids"][0, :, :3].tolist() == [[0, 1, 2], [0, 1, 3], [0, -1, -1]]
    assert once.valid.tolist() == [[True] * 3, [True, False, False]]
    assert once.rewards[:, 0].tolist() == [1, -1] and once.rewards[0, 2] == -1  # an unfinished one has `last_reward`
    assert np.isnan(once.extras["task_scores"][1, 1:]).all()


def searched(scripted, priority=likelihood, **settings):
    """The first tree's result, and the forks that were expanded in it, in their order."""
    expanded = []

    def watched(nodes):
        expanded.extend({word(node.parent) for node in nodes if node.tree == 0})
        return priority(nodes)

    rollout, tasks = scripted(env := Copied())
    with Forks(rollout, tasks[:1]) as forks:
        if settings.get("goal"):
            settings["goal"] = forks.correct
        (best,) = best_first(forks, watched, width=3, **settings)
        assert len(env.open) <= 1
    return word(best), expanded


def test_the_likelihood_of_a_fork_counts_each_turn_by_its_mean_over_tokens():
    turns = [types.SimpleNamespace(logprobs=np.float32(x)) for x in ([-1, -2, -6], [], [-3])]  # the second was written
    node = types.SimpleNamespace(path=turns, depth=3)
    assert likelihood([node]) == [(-3 - 3) / 3]
    assert likelihood([node], depth_power=2.0) == pytest.approx([(-3 - 3) / 9])


def test_best_first_expands_the_highest_priority_within_its_budget(scripted):
    def total(nodes):
        return likelihood(nodes, depth_power=0.0)

    # Worked by hand: "aaa" has -1.5, so everything that is older and no worse comes before it.
    assert searched(scripted, total) == ("aaa", ["", "a", "b", "aa", "ab", "ba"])
    assert searched(scripted) == ("aaa", ["", "a", "aa"])
    assert searched(scripted, lambda nodes: [-x for x in likelihood(nodes)]) == ("ccc", ["", "c", "cc"])
    assert searched(scripted, total, budget=2) == ("b", ["", "a"])
    assert searched(scripted, lambda nodes: [math.nan if "a" in word(x) else x.depth for x in nodes])[0] == "bbb"
    assert searched(scripted, goal=True, budget=13)[0] == "bca"
    assert searched(scripted, goal=True, budget=4)[0] == "aaa"
    with pytest.raises(rljax.UsageError, match="a number for each of its 3 forks"):
        searched(scripted, lambda nodes: 1.0)


def test_best_first_prefers_a_fork_that_can_go_on_to_a_likelier_one_that_is_truncated(scripted):
    rollout, tasks = scripted(Copied())
    settings = copy.deepcopy(rollout.env.settings)
    settings.max_turns = 2
    rollout.env = dataclasses.replace(rollout.env, settings=settings)
    with Forks(rollout, tasks[:1]) as forks:
        (best,) = best_first(forks, width=3, budget=2)
    assert word(best) == "b"  # and not "aa", which has reached the limit


def test_equal_actions_and_equal_states_are_searched_once(scripted):
    with Forks(*scripted(Copied())) as forks:
        children = forks.expand(forks.roots[:1], 4, merge=True)[0]
        assert {child.action: child.share for child in children} == {"a": 0.5, "b": 0.25, "c": 0.25}
    rollout, tasks = scripted(changed(Listed(), fork=copy.deepcopy))
    with Forks(rollout, tasks[:1]) as forks:
        best_first(forks, width=3, distinct_states=True)
    assert rollout.counts["env/steps"] == 6  # all that follows the root looks alike


@pytest.mark.parametrize(("until_solved", "score"), [(False, 0.0), (True, 1.0)])
def test_an_evaluation_sees_the_environments_verdict_only_if_told_to(scripted, until_solved, score):
    settings = rljax.config.node(**searching.DEFAULTS | dict(methods="best_first", width=3, until_solved=until_solved))
    metrics = searching.evaluate(settings, *scripted(Copied()), {}, SetScores(())).metrics
    assert metrics["score"] == metrics["best_first_pass" if until_solved else "best_first"] == score
    assert until_solved or metrics["turns/best_first"] == metrics["tokens/best_first"] == 9


def test_best_first_iteration_finds_the_solution_and_never_goes_on_from_an_error(scripted):
    rollout, tasks = scripted(Copied())
    batch = _trees.searched_episodes(rollout, tasks, width=3)
    assert batch.correct.all() and rollout.texts(batch) == [["bca"]] * 2
    assert not any(row["actions"][:2] == ["a", "b"] for row in rollout.transcripts)


def test_portools_tree_has_a_leaf_for_each_row_and_shares_turns_only_if_it_branches(scripted):
    for branching in (1, 3):
        rollout, tasks = scripted(env := Copied())
        batch = _trees.forked_groups(rollout, tasks, np.random.default_rng(0), branching=branching)
        assert batch.valid.shape == (2, 4) and batch.finished.all() and not env.open
        assert batch.mask.sum() == rollout.counts["sampled_tokens"] == 2 * 4 * 3
        assert (batch.extras["fork_ids"].max((1, 2)) == 11).all() == (branching == 1)


def test_toolchain_follows_its_memory_where_the_policy_would_not(scripted):
    assert _toolchain.likeness("axcy", ["zz", "abcde"]) == 0.5
    assert _toolchain.progress("pay", [["go", "pay"], ["pay", "a", "b", "c"], ["go"]]) == 0.625
    assert _toolchain.progress("pays", [["go", "pay"]]) == 1
    rollout, tasks = scripted(Copied())
    with Forks(rollout, tasks[:1]) as forks:
        ranked = functools.partial(rljax.recipes.toolchain, forks=forks, plans=[["b", "c", "a"]])
        (d,) = forks.write(forks.roots, ["d"])
        d.share = 0.75  # no plan has it, and its nearest is "c": two thirds of the way, where it imagines one third
        assert ranked([d]) == pytest.approx([-math.sqrt(1 * 0.25) - math.sqrt(1 / 3 * 2 / 3)])
        uneven = -(0.25**0.75) - (1 / 3) ** 0.75 * (2 / 3) ** 0.25
        assert ranked([d], alpha=0.25, beta=0.75) == pytest.approx([uneven])
        assert word(best_first(forks, functools.partial(ranked, plans=[["c"] * 3]), width=3)[0]) == "ccc"


def portool_by_loops(paths, rewards, legal, lengths):
    """Each turn's advantage, by its path from the root."""

    def standard(value, values):
        return (value - np.mean(values)) / (np.std(values, ddof=1) + 1e-6) if len(values) > 1 else 0.0

    turns = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    leaves = {turn: [g for g, path in enumerate(paths) if path[: len(turn)] == turn] for turn in turns}
    siblings = {turn: [other for other in turns if other[:-1] == turn[:-1]] for turn in turns}
    earned = {
        turn: [0.95 ** (len(paths[g]) - len(turn)) * rewards[g] + (0.25 if legal[turn[-1]] else -0.25) for g in own]
        for turn, own in leaves.items()
    }
    forks = len({turn[:-1] for turn in turns if len(siblings[turn]) > 1})
    found = {}
    for g, path in enumerate(paths):
        for turn in (path[: depth + 1] for depth in range(len(path))):
            summary = np.mean if len({max(earned[other]) for other in siblings[turn]}) == 1 else max
            of_fork = standard(summary(earned[turn]), [summary(earned[other]) for other in siblings[turn]])
            weight = len(paths) * lengths[list(path)].sum() / len(leaves[turn]) / lengths[turn[-1]]
            of_leaves = np.mean([standard(rewards[leaf], rewards) for leaf in leaves[turn]])
            found[g, len(turn) - 1] = of_leaves + weight / len(siblings[turn]) / forks * of_fork
    return found


@pytest.mark.parametrize("outcome", [1.0, 0.5])
def test_portools_advantage_is_that_of_the_papers_loops(outcome):
    # Turn 6 has a higher mean than turn 0. At their best they tie, or with 0.5 turn 0 leads. The last row is not valid.
    paths = [(0, 1, 2), (0, 1, 3), (0, 4, 5), (6, 7, 8), (6, 9), (0, 1, 10)]
    rewards, lengths = np.float32([1, 0, -1, outcome, 0, 9]), 1 + np.arange(11) % 2
    legal = ~np.isin(np.arange(11), (4, 9))
    fork_ids, turn_ids = np.full((1, 6, 4), -1), np.full((1, 6, 6), -1)
    for g, path in enumerate(paths):
        fork_ids[0, g, : len(path)] = path
        turn_ids[0, g, : lengths[list(path)].sum()] = np.arange(len(path)).repeat(lengths[list(path)])
    valid = rewards[None] < 9
    found = advantages.portool(rewards[None], legal[fork_ids], fork_ids, valid, turn_ids >= 0, turn_ids)
    for (g, turn), expected in portool_by_loops(paths[:5], rewards[:5], legal, lengths).items():
        same(np.asarray(found)[0, g, turn_ids[0, g] == turn], expected)


def test_the_filter_drops_both_tails_of_the_correct_turns():
    turn_ids = np.array([[[0, 0, 1, 2, 3, 4]] * 2])
    logprobs = np.float32([[[-3, -3, -4, -1, -0.1, -2], [-9] * 6]])  # the first turn is the least likely only in sum
    correct = np.array([[True, False]])
    kept = advantages.middling_turns(logprobs, logprobs, correct, turn_ids >= 0, turn_ids, easiest=0.4, hardest=0.2)
    assert np.asarray(kept).tolist() == [[[True, True, False, False, False, True], [False] * 6]]


def test_the_store_drops_its_oldest_caches_and_a_fork_samples_what_a_fresh_call_would():
    model, _ = tiny()
    session = ForkingSession(Sampler(2, stop_ids=(), slots=4), model, 16)
    first, second, third = [3, 4, 5, 6], [3, 7, 7, 4], [5, 5, 5, 5]
    keys = np.arange(4, dtype=np.uint32).reshape(2, 2)
    # Two caches fit. The fourth call goes back to one that the third has not used, and the fifth to one that is gone.
    calls = [
        ([first, first], 3),
        ([second] * 2, 2),
        ([[*first, 3]] * 2, 1),
        ([[*second, 3, 3]] * 2, 2),
        ([third] * 2, 3),
    ]
    for prompts, unread in [*calls, ([[*first, 3, 4]] * 2, 4)]:
        before = session.read
        samples = session(dict(enumerate(prompts)), keys)
        assert session.read - before == unread
        assert_plain(model, prompts, samples.tokens, samples.logprobs)


def assert_plain(model, prompts, replies, logprobs):
    rows = np.zeros((len(prompts), 8), int)
    for row, prompt, reply in zip(rows, prompts, replies, strict=True):
        row[: len(prompt) + len(reply)] = [*prompt, *reply]
    logits = np.asarray(model(rows), np.float64)
    plain = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    for row, prompt, reply, found in zip(plain, prompts, replies, logprobs, strict=True):
        np.testing.assert_allclose(found, row[len(prompt) - 1 + np.arange(len(reply)), reply], atol=1e-4)


class Tally:
    """It takes the place of the page's tools, which a random model never calls."""

    fork = staticmethod(copy.deepcopy)

    def reset(self, task, seed):
        return [], ""

    def step(self, state, action):
        state.append(len(action))
        return state, str(len(state)), 0.0, len(state) == 3


def test_the_pages_example_resumes_exactly_and_reads_no_history_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"{n}+{n}", "answer": 2 * n} for n in range(10, 50)]
    pathlib.Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), page)
    changes = {"steps": 2, "data.chat": False, "rollout.max_new_tokens": 1, "rollout.prompts": 2, "env.workers": 0}
    changes |= {"search.methods": "best_first", "search.width": 4, "eval.tasks": 2}
    config = rljax.config.override(page["get_config"]("smoke"), changes)
    config.env.make = rljax.bind(Tally)

    rljax.train(config, "whole")
    with rljax.Run(config, "stopped") as run:
        next(run)
    with rljax.Run(config, "stopped") as run:
        list(run)
        rollout = run.learner.engine.rollout(run.model()[0], ActorState(), jax.random.key(0), 0, 4)
        tasks = run.learner.source.tasks.first[:2]
    assert untimed("stopped") == untimed("whole")
    last = untimed("whole")[-1]
    assert last["logprob_gap"] < 1e-4 and last["grad_norm"] > 0 and last["env/copies"] and "eval/best_first" in last

    with Forks(rollout, tasks) as forks:
        best_first(forks, functools.partial(likelihood, depth_power=0.0), budget=6)
    expanded = {tuple(fork.prompt[:-1]) for root in forks.roots for fork in root.walk() if fork.children}
    beginnings = {context[:length] for context in expanded for length in range(1, len(context) + 1)}
    assert len(expanded) == 12 and rollout.counts["read_tokens"] <= len(beginnings) + len(tasks[0].tokens)


def test_the_pages_collector_gives_each_turn_its_leaves_mean_advantage_once(scripted):
    page = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), page)
    batch = page["two_by_two"](*scripted(Spelling())).take([0])
    assert batch.mask.sum(-1).tolist() == [[3, 3, 2, 2]]  # the first and third rows share a turn, as do the others
    objective = Objective.of(page["recipe"])
    arrays = batch.named() | {"rewards": np.float32([[3, 0, 1, 0]]), "key": jax.random.key(0)}
    logprobs = batch.sampler_logprobs

    def loss(now):
        derived = objective.derive(arrays, {}) | {"logprobs": now, "old_logprobs": logprobs}
        return objective.loss(derived, objective.loss.weigh(derived)[0])[0]

    # The leaves' advantages are 2, -1, 0 and -1 over the root of 2, and there are ten turns.
    same(-10 * math.sqrt(2) * slope(loss, logprobs)[batch.mask], [1, 2, 2, -1, -1, -1, 0, 0, -1, -1])
