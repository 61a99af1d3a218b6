"""MLE-Dojo: Interactive Environments for Empowering LLM Agents in Machine Learning Engineering, arXiv:2505.07782."""

import statistics
from collections.abc import Callable, Generator

from rljax import envs
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import tables
from rljax.types import Metrics

Agent = Callable[[], Generator[str, str, None]]  # it yields replies, and is sent the observations
TASKS = 6


def attentive() -> Generator[str, str, None]:
    """Reads the task, tries code with a bug in it, mends that if it is told of it, and submits."""
    information = yield "request_info"
    reply = tables.with_code("validate_code", tables.kind_in(information)).replace("train.csv", "training.csv")
    feedback = yield reply
    if "FileNotFoundError" in feedback:
        reply = reply.replace("training.csv", "train.csv")
    yield reply.replace("validate_code", "execute_code")


def constant() -> Generator[str, str, None]:
    yield tables.with_code("execute_code", "mean")


def played(agent: Agent, trial: Trial) -> Metrics:
    env = envs.Competition()
    tasks = [tables.competition(f"seed {trial.seed}", number) for number in range(1 if trial.smoke else TASKS)]
    env.check_rows(tasks)
    places = []
    scored = []
    for task in tasks:
        state, _ = env.reset(task, trial.seed)
        replies = agent()
        reply = next(replies)
        place = 0.0
        while reply:
            step = env.step(state, reply)
            state = step.state  # type: ignore[assignment]
            place += step.reward
            try:
                reply = replies.send(str(step.observation))
            except StopIteration:
                reply = ""
        places.append(place)
        scored.append(bool(state.scores))
    return {"place": statistics.fmean(places), "scored": statistics.fmean(scored)}


def with_feedback(trial: Trial) -> Metrics:
    return played(attentive, trial)


def guessing(trial: Trial) -> Metrics:
    return played(constant, trial)


CLAIM = Claim(
    paper="MLE-Dojo",
    statement=(
        "With actions to ask, validate and execute, an agent can read a task, fix its code from the feedback, and "
        "climb a leaderboard."
    ),
    task=(
        "Six competitions of `tables` for each seed, played as text in `envs.Competition`, which runs code in the "
        "sandbox."
    ),
    arms=[Arm("An agent that asks and validates", measure=with_feedback), Arm("A constant guess", measure=guessing)],
    figure="Fraction of the leaderboard that the best submission beats",
    metric="place",
    rule=Beats(0.5),
    shows=["scored"],
    note="This checks that the interface works, and compares no models or methods. Both agents are scripts. The "
    "paper's Kaggle tasks are not shipped, and none of its scores is reproduced. A leaderboard here is four "
    "milestones, each better than a constant guess.",
)
