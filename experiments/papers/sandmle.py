"""SandMLE: Synthetic Sandbox for Training Machine Learning Engineering Agents, arXiv:2604.04872."""

import dataclasses
import functools
import random
from typing import Any

from ml_collections import ConfigDict

import rljax
from rljax import envs
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small, tables
from rljax.rewards.sandbox import Sandbox

ASK = "ask\n"
COMMANDS = (ASK, *(f"fit {name}\n" for name in tables.FITS))
SEEDS = 3  # tasks, on which the teacher's episodes are recorded
GENERATED = 18
HELD_OUT = 12
_SKILL = 0.6


@functools.cache
def _output(sandbox: Sandbox, source: str) -> tuple[bool, str]:
    return sandbox.run(source)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Commands(envs.Competition):
    """The competition for a tiny model. A word stands for each reply, and a word for each observation."""

    words = (
        "Compete.\n",
        "What?\n",
        *COMMANDS,
        *(f"It is a {kind}.\n" for kind in tables.DESCRIPTIONS),
        *(f"Up {count}.\n" for count in range(5)),
    )

    @property
    def prompt(self) -> str:
        return self.words[0]

    def run(self, source: str) -> tuple[bool, str]:
        """The programs are deterministic, so each runs once on each task."""
        return _output(self.sandbox, source)

    def step(self, state: Any, action: str) -> envs.Step:
        command = action.strip() + "\n"
        if command not in COMMANDS:
            return envs.Step(state, "What?\n", legal=False)
        if command == ASK:
            step = super().step(state, "request_info")
            return step._replace(observation=f"It is a {tables.kind_in(str(step.observation))}.\n")
        step = super().step(state, tables.with_code("execute_code", command.split()[1]))
        return step._replace(observation=f"Up {round(4 * step.reward)}.\n")


def teacher_episodes(env: Commands, tasks: list[Row], count: int) -> list[Row]:
    """A fallible teacher's: it asks and then makes the right fit, but two of its moves in five are random."""
    rng = random.Random(0)
    rows = []
    for number in range(count):
        task = tasks[number % len(tasks)]
        first = ASK if rng.random() < _SKILL else rng.choice(COMMANDS)
        knows = first == ASK and rng.random() < _SKILL
        second = f"fit {tables.kind_in(task['description'])}\n" if knows else rng.choice(COMMANDS[1:])
        moves = [second, first]
        rows += envs.record(env, lambda state, rng, moves=moves: moves.pop(), [task], 1, 2)  # type: ignore[misc]
    return rows


def competitions(split: str, kind: str, env: Commands, *, validation: bool = False) -> list[Row]:
    """The generated tasks; or, for imitation, the teacher's episodes on the first few, the seed tasks."""
    name = "validation" if validation and split != "train" else split
    count = GENERATED if split == "train" else HELD_OUT
    tasks = [{"prompt": env.prompt} | tables.competition(name, number) for number in range(count)]
    return tasks if kind == "prompts" else teacher_episodes(env, tasks[:SEEDS], 192)


def config(method: str) -> ConfigDict:
    shared = small.for_episodes(Commands.words, turns=2, tokens=1, stop="\n") | {
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule": "linear",
        "eval.samples": 16,
    }
    by_family = {"online": {"steps": 20, "rollout.prompts": 6}, "offline": {"steps": 60, "rollout.prompts": 32}}
    return rljax.text_config(method, env=Commands, source=competitions, settings=shared, method_settings=by_family)


CLAIM = Claim(
    paper="SandMLE",
    statement=(
        "On generated tasks with tiny datasets, GRPO over whole episodes is affordable, and beats SFT on a teacher's "
        "episodes of the seed tasks."
    ),
    task=(
        "`tables`, in two turns. The policy can ask what kind of rule a table follows, and run one of four fitting "
        "programs in the sandbox. Its reward is the fraction of milestones that it passes."
    ),
    arms=[
        Arm("GRPO on generated tasks", config("grpo"), uses={"init_from": Arm("tables clone", config("sft"))}),
        Arm("SFT on seed tasks", config("sft")),
    ],
    figure="Fraction of the milestones that are passed, on held-out tasks",
    rule=Beats(0.1),
    note=(
        "The paper's domain is not reproduced: the policy chooses among fixed programs and writes none, and a seeded "
        "program stands in for the models that generate tasks. The teacher is a script that acts at random 40% of the "
        "time, which limits what SFT can reach. GRPO starts from such an SFT run, whose learning rate is not searched."
    ),
)
