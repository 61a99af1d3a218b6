"""What samples.jsonl holds."""

import collections
import json

import numpy as np
import pytest
import transformers
from helpers import SMOLLM, collect, playing, quick, update

import rljax
from rljax.collection.transcripts import Speller
from rljax.learners._saved_samples import SampleSaver


def saved_step(config):
    """A step's batch, and what is saved of it."""
    learner = config.recipe.learner(config)
    state, batch = collect(learner, learner.init(), 1)
    state, _ = update(learner, state, batch.data, 1)
    return batch, learner.logged(batch, state.train)


def by_group(rows):
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row["group"]].append(row)
    return list(groups.values())


def fussy(completions, log_extra):
    log_extra("length", ["mine"] * len(completions))
    log_extra("note", ["seen"] * len(completions))
    return [len(str(text)) % 5 if index != 5 else float("nan") for index, text in enumerate(completions)]


def reversed_and_halved(rollout, tasks):
    """The batch that is trained on has other places than the one that was scored."""
    return rljax.types.Rollouts.join([rollout(tasks[:2]), rollout(tasks[2:])]).take([3, 0]).padded(4)


def test_a_sample_says_what_its_reply_was_and_earned():
    config = quick({"log.samples": 16})
    config.rewards.fussy = rljax.rewards.weighted(fussy, weight=0.5)
    config.recipe.collect = rljax.bind(reversed_and_halved)
    batch, saved = saved_step(config)
    groups = by_group(saved)
    assert [len(group) for group in groups] == [4, 4, 4, 4]
    for place, group in ((0, groups[3]), (1, groups[0])):
        rewards = np.array([row["reward"] for row in group])
        assert rewards == pytest.approx(batch.data.rewards[place])
        expected = (rewards - rewards.mean()) / rewards.std(ddof=1)
        assert [row["advantage"] for row in group] == pytest.approx(expected, abs=5e-3)
        for index, row in enumerate(group):
            sampled = batch.data.mask[place, index]
            assert row["task"] == batch.data.extras["task_ids"][place]
            assert row["length"] == len(row["tokens"]) == sampled.sum()
            assert row["logprobs"] == pytest.approx(batch.data.sampler_logprobs[place, index, sampled], abs=1e-3)
    assert not any("advantage" in row for row in groups[1] + groups[2])

    first = saved[0]
    assert first["answer"] and first["note"] == "seen" and first["logged/length"] == "mine"
    assert first["reward"] == pytest.approx(sum(first["rewards"].values()) - 0.5 * first["rewards"]["fussy"])
    assert ["failure" in row for row in saved] == [index % 8 == 5 for index in range(16)]


def with_baselines(rollout, tasks):
    """Greedy replies that are not trained on, and then a group that is sampled in two halves."""
    rollout(tasks, temperature=0.0)
    first, second = rollout(tasks), rollout(tasks)
    return rljax.types.Rollouts.join([first, second], axis=1)


def test_the_groups_that_are_saved_are_those_that_were_trained_on():
    config = quick()
    config.recipe.collect = rljax.bind(with_baselines)
    batch, saved = saved_step(config)
    assert [row.get("origin") for row in batch.samples] == ["temperature 0"] * 16 + [None] * 32
    assert {len(group) for group in by_group(saved)} == {8} and all("advantage" in row for row in saved)


def test_an_episode_has_its_tokens_turn_by_turn():
    _, saved = saved_step(playing())
    assert max(len(row["actions"]) for row in saved) > 1
    for row in saved:
        assert sorted(set(row["token_turns"])) == list(range(len(row["actions"])))
        assert len(row["tokens"]) == len(row["logprobs"]) == row["length"] and "advantage" in row


def transcript(place, reward, text="x", data_source="a"):
    tokens = {"sample_id": place, "ids": np.zeros(len(text), int), "logprobs": np.full(len(text), -1.0)}
    shared = {"task": 100 - place // 4, "group": place // 4, "data_source": data_source}
    return shared | {"completion": text, "reward": reward, "place": place, "_tokens": tokens}


def saver(least=4, most_bytes=500_000):
    return SampleSaver(least, most_bytes, lambda ids: ["x"] * len(ids))


def test_whole_groups_are_saved_with_the_best_and_the_worst():
    rows = [transcript(place, {13: 9, 22: -9}.get(place, 0), data_source="ab"[place >= 32]) for place in range(80)]
    saved = saver().of_training(rows, ())
    assert [group[0]["group"] for group in by_group(saved)] == [0, 3, 5, 8] and len(saved) == 16
    assert {row["extreme"]: row["place"] for row in saved if "extreme" in row} == {"best": 13, "worst": 22}
    assert len(saver(least=30).of_training(rows, ())) == 32
    assert saver(least=0).of_training(rows, ()) == []

    followed = {row["task"] for row in saver().of_evaluation(rows)}
    assert followed == {*range(93, 101), *range(81, 89)}  # the first 8 of each set


@pytest.mark.parametrize(("most_bytes", "count", "with_tokens"), [(0, 4, 0), (33_000, 12, 1), (200_000, 12, 12)])
def test_tokens_and_then_replies_give_way_to_the_size(most_bytes, count, with_tokens):
    rows = [transcript(place, {13: 9, 22: -9}.get(place, 0), "x" * 1300) for place in range(80)]
    saved = saver(most_bytes=most_bytes).of_training(rows, ())
    assert (len(saved), sum("tokens" in row for row in saved)) == (count, with_tokens)
    assert {13, 22} <= {row["place"] for row in saved}
    assert not most_bytes or sum(len(json.dumps(row)) + 1 for row in saved) <= most_bytes


def test_tokens_join_up_to_the_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = " So: 龘靐 is 🦜!\n\n<|im_end|>"
    ids = tokenizer(text)["input_ids"]
    texts = Speller(tokenizer)(ids)
    assert "".join(texts) == text and len(texts) == len(ids) and "" in texts
