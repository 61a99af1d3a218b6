import pytest

from rljax import UsageError
from rljax.rewards import regex_format, tag_format, weighted
from rljax.rewards.scorer import Scorer, TrainerState


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("<think>a</think><answer>b</answer>", 1),
        ("\n<think>\n1 < 2\nso\n</think>\n\n<answer> <b>2</b> </answer>\n", 1),
        ("", 0),
        ("<answer>b</answer>", 0),
        ("<answer>b</answer><think>a</think>", 0),
        ("<think> \n</think><answer>b</answer>", 0),
        ("<think>a</think><answer>b", 0),
        ("Sure. <think>a</think><answer>b</answer>", 0),
        ("<think>a</think> so <answer>b</answer>", 0),
        ("<think>a</think><answer>b</answer> Done.", 0),
        ("<think>a</think><answer>b</answer><answer>c</answer>", 0),
        ("<think>a <answer>c</answer></think><answer>b</answer>", 0),
    ],
)
def test_tags_come_once_each_and_in_order(reply, score):
    assert tag_format([reply, [{"role": "assistant", "content": reply}]]) == [score, score]


def test_tags_must_be_a_list():
    with pytest.raises(UsageError, match="list of names"):
        tag_format(["<a>b</a>"], tags="answer")


def test_bad_settings_are_refused_at_set_up():
    with pytest.raises(UsageError, match="list of names"):
        Scorer({"tags": weighted(tag_format, tags="answer")}, set())
    with pytest.raises(UsageError, match="not a regular expression"):
        Scorer({"digits": weighted(regex_format, pattern="(")}, set())


def test_a_pattern_must_match_the_whole_reply():
    replies = ["So\nit is\n#### 12\n", "#### 12 apples", ""]
    assert regex_format(replies, pattern=r".*#### \d+") == [1, 0, 0]


def test_their_settings_come_from_the_config():
    rewards = {"tags": weighted(tag_format, 0.5, tags=("answer",)), "digits": weighted(regex_format, 2, pattern=r"\d+")}
    scorer = Scorer(rewards, set())
    scores = scorer({"prompts": ["?"] * 3, "completions": ["<answer>1</answer>", "1", "a"]}, TrainerState(0, 1, 0))
    assert sum(scorer.weights[name] * values for name, values in scores.values.items()).tolist() == [0.5, 2, 0]
