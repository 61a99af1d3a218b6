"""Eight errands, each of which takes four calls of tools in the right order.

A request is like "Please book for Ann." Each reply is one token: a tool's name, or " done.", which ends the episode. At
each stage one tool is right. Another is a decoy, whose call succeeds too and spoils the errand without a word. Any
other call fails, and wastes a turn. Held-out requests are for other people, so they need the same calls.

Every run starts from a clone of a careless agent, which has a bad habit at one stage of most errands: there it calls
the decoy more often than the right tool. So greedy decoding does not mend it.
"""

import dataclasses
import random
from typing import NamedTuple

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments.papers.tasks import small

ERRANDS = (" book", " cancel", " renew", " refund", " move", " order", " report", " return")
TOOLS = (" login.", " search.", " select.", " check.", " price.", " pay.", " confirm.", " notify.")
DONE = " done."
PEOPLE = tuple(f" for {number}." for number in range(48))
STAGES = 4
PASSED = tuple(f" Stage {stage + 1}." for stage in range(STAGES))
FAILED = " Error."
TURNS = 8


class Stage(NamedTuple):
    right: str
    decoy: str
    is_habit: bool  # the careless agent prefers the decoy


def _stages(errand: str) -> tuple[Stage, ...]:
    rng = random.Random(errand)
    tools = rng.sample(TOOLS, 2 * STAGES)
    habit = rng.randrange(STAGES + 1)  # the last stands for none
    return tuple(Stage(tools[stage], tools[STAGES + stage], stage == habit) for stage in range(STAGES))


WORKFLOWS = {errand: _stages(errand) for errand in ERRANDS}


class State(NamedTuple):
    errand: str
    passed: int = 0  # stages
    spoilt: bool = False


@dataclasses.dataclass(frozen=True)
class Errands:
    """The environment. An errand that is done right earns 1."""

    words = ("Please", *ERRANDS, *PEOPLE, *TOOLS, DONE, *PASSED, FAILED)

    def reset(self, task: Row, seed: int) -> tuple[State, str]:
        return State(task["errand"]), ""

    def fork(self, state: State) -> State:
        return state

    def step(self, state: State, action: str) -> Step:
        call = f" {action.strip()}"
        if call == DONE:
            right = state.passed == STAGES and not state.spoilt
            return Step(state, "", float(right), done=True, solved=right)
        stage = WORKFLOWS[state.errand][state.passed] if state.passed < STAGES else None
        if not stage or call not in (stage.right, stage.decoy):
            return Step(state, FAILED, legal=False, solved=False)
        after = State(state.errand, state.passed + 1, state.spoilt or call == stage.decoy)
        return Step(after, PASSED[state.passed], solved=False)

    def demonstrate(self, state: State, rng: random.Random) -> str:
        """The careless agent."""
        if rng.random() < 0.15:
            return rng.choice(TOOLS)
        if state.passed == STAGES:
            return DONE
        stage = WORKFLOWS[state.errand][state.passed]
        return stage.decoy if rng.random() < (0.65 if stage.is_habit else 0.25) else stage.right


def requests(split: str, kind: str, env: Errands, max_turns: int, *, validation: bool = False) -> list[Row]:
    """Every errand for each of the split's people; or, for cloning, the careless agent's episodes on them."""
    people = [person for person in PEOPLE if small.belongs(person, split, validation)]
    rows = [{"prompt": f"Please{errand}{person}", "errand": errand} for person in people for errand in ERRANDS]
    if kind == "prompts":
        return rows
    return rljax.envs.record(env, env.demonstrate, rows, 4000, max_turns)


def config(method: str, settings: small.Settings | None = None) -> ConfigDict:
    """A run of 768 episodes."""
    shared = small.for_episodes(Errands.words, turns=TURNS, tokens=1) | {
        "steps": 12,
        "eval.samples": 8,
    }
    made = rljax.text_config(method, env=Errands, source=requests, settings=shared)
    return rljax.config.override(made, settings or {})


_CLONING = {"steps": 300, "rollout.prompts": 32, "optimizer.learning_rate": 1e-2, "optimizer.schedule": "linear"}
START = Arm("errands clone", config("sft", _CLONING))
TASK = "`errands`: make four tool calls in order. A wrong call may fail, or may silently spoil the errand."
FIGURE = "Fraction of held-out errands that are completed correctly"
