"""Decorators that tell a learner something about a stage, a loss, a collector or a reward function."""

from collections.abc import Callable
from typing import Any, TypeVar

from rljax.types import Field

__all__ = [
    "adds", "compares_group", "forks_episodes", "reads", "reads_correct", "shares_tokens", "single_turn", "with_memory",
    "zero_without",
]  # fmt: skip

Function = TypeVar("Function", bound=Callable[..., Any])


def compares_group(fn: Function) -> Function:
    """Marks a stage that needs at least two responses to a prompt. A run with groups of one then fails at set-up."""
    return _marking("compares_group", True)(fn)


def zero_without(name: str) -> Callable[[Function], Function]:
    """Marks a loss whose value and gradient are zero on every response where the array `name` is zero.

    The trainer then skips the forward and backward pass of such responses.
    """
    return _marking("zero_without", name)


def with_memory(init: Callable[..., object]) -> Callable[[Function], Function]:
    """Marks a stage of `derive` that keeps a state between steps, such as a running mean.

    The stage takes `memory`, and returns its result and the next memory. `init` returns the first memory, and may take
    `num_tasks` and `num_rewards`. A memory is an array, or a list or dict of arrays. It advances once for each trained
    batch, and checkpoints save it.
    """
    return _marking("init_memory", init)


def adds(**fields: Field | int) -> Callable[[Function], Function]:
    """Declares the arrays that a collector adds to its batch, so that stages and losses can take them by name.

    Each value is a `types.Field`, against which the array is checked, or the number of leading axes: 1 for [P], 2 for
    [P, G], 3 for [P, G, T].
    """
    return _marking("adds", fields)


def reads(*columns: str, text: bool = True) -> Callable[[Function], Function]:
    """Declares the columns that a collector needs in every training row. With `text`, each must be a string."""
    return _marking("reads", dict.fromkeys(columns, text))


def single_turn(fn: Function) -> Function:
    """Marks a collector that does not support environments. A run with one then fails at set-up."""
    return _marking("single_turn", True)(fn)


def forks_episodes(fn: Function) -> Function:
    """Marks a collector that uses `learners.Forks`. A run that cannot fork episodes then fails at set-up."""
    return _marking("forks_episodes", True)(fn)


def checked_by(check: Callable[..., Any]) -> Callable[[Function], Function]:
    """Marks a reward function with one that is called with its settings at set-up, and may refuse."""
    return _marking("check", check)


def checks_rows(check: Callable[..., Any]) -> Callable[[Function], Function]:
    """Marks a reward function with one that is called at set-up with all the rows and its settings, and may refuse."""
    return _marking("check_rows", check)


def checks_models(check: Callable[..., Any]) -> Callable[[Function], Function]:
    """Marks a reward function with one that is called as each local model of `config.needs` is loaded, and may refuse.

    It gets the model's name, its `learners.Reader`, the rows that the reward scores, and the reward's settings.
    """
    return _marking("check_model", check)


def checks_samples(check: Callable[..., Any]) -> Callable[[Function], Function]:
    """Marks a denoiser's reward with a function that may refuse at set-up.

    It gets the samples' shape, the distinct training prompts, the training set, and the reward's settings.
    """
    return _marking("check_samples", check)


def checks_evaluation(check: Callable[..., Any]) -> Callable[[Function], Function]:
    """Gives a reward function a check that runs at set-up if the reward is the one that gives `eval/score`.

    The check gets the reward's name and its settings, and may raise `UsageError`.
    """
    return _marking("check_evaluation", check)


def names_a_phase(fn: Function) -> Function:
    """Marks a function for `config.needs` that names an earlier phase. `text_config` keeps it for every method."""
    return _marking("names_a_phase", True)(fn)


def grades_against(column: str) -> Callable[[Function], Function]:
    """Marks a reward function that gives None only where it cannot read the gold answer in this column."""
    return _marking("gold_column", column)


def shows_prompts_to(*settings: str) -> Callable[[Function], Function]:
    """Marks a reward function with its settings that name models which read the prompts, and so must see any images."""
    return _marking("shows_prompts_to", settings)


def reads_correct(fn: Function) -> Function:
    """Marks a collector that reads a batch's `correct`. The run then stops early if no reward reaches `correct.at`."""
    return _marking("reads_correct", True)(fn)


def shares_tokens(*models: str) -> Callable[[Function], Function]:
    """Names the models to which a collector passes the policy's token ids. They must have the policy's tokenizer."""
    return _marking("shares_tokens", models)


def _marking(name: str, value: Any) -> Callable[[Function], Function]:
    def mark(fn: Function) -> Function:
        setattr(fn, name, value)
        return fn

    return mark
