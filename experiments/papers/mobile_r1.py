"""Mobile-R1: Interactive Reinforcement Learning for VLM-Based Mobile Agent via Task-Level Rewards, arXiv:2506.20332."""

import random
from typing import NamedTuple

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments import screens
from rljax.experiments.papers.tasks import small, tapping

TOKENS = 10_000


class State(NamedTuple):
    page: screens.Page
    labelled: bool


class Phone:
    """`screens.Forms`, in which a task that is `labelled` is a single tap. That earns 1 on the right button."""

    forms = screens.Forms()

    def reset(self, task: Row, seed: int) -> tuple[State, str]:
        page, screen = self.forms.reset(task, seed)
        return State(page, task.get("labelled", False)), screen

    def step(self, state: State, action: str) -> Step:
        if state.labelled:
            hit = bool(screens.hits(action, state.page.target))
            return Step(state, "", float(hit), done=True, solved=hit)
        step = self.forms.step(state.page, action)
        return step._replace(state=state._replace(page=step.state))


def labelled_steps(tasks: list[Row]) -> list[Row]:
    """A task for each screen that the demonstrator meets, which includes the dialogs after its slips."""
    rng = random.Random(0)
    steps = []
    for task in tasks:
        page, _ = Phone.forms.reset(task, 0)
        while page.number < screens.PAGES:
            steps.append(task | {"page": page.number, "dialog": page.dialog, "labelled": True})
            page = page.after(bool(screens.hits(Phone.forms.demonstrate(page, rng), page.target)))
    return steps


def tasks(split: str, kind: str, max_turns: int, *, single_taps: bool = False, validation: bool = False) -> list[Row]:
    """A held-out task begins just after a wrong tap. A training task does not."""
    forms = Phone.forms
    if split == "test":
        return [task | {"dialog": True} for task in forms.tasks("validation" if validation else "test")]
    whole = forms.tasks(split)
    if kind == "episodes":
        return rljax.envs.record(forms, forms.demonstrate, whole, len(whole), max_turns)
    return labelled_steps(whole) if single_taps else whole


def stage(method: str, settings: small.Settings) -> ConfigDict:
    shared = screens.SETTINGS | screens.OF_FORMS | tapping.QUIET | {"env.max_turns": 6}
    return rljax.text_config(method, env=Phone, source=tasks, settings=shared | settings)


def grpo(steps: int, single_taps: bool) -> ConfigDict:
    # The budget of tokens ends a run, so the rate cannot fall with the steps.
    return stage("grpo", {"steps": steps, "data.source.single_taps": single_taps, "optimizer.schedule": "constant"})


FORMAT = Arm(
    "Mobile-R1 stage one",
    stage("sft", {"steps": 50, "rollout.prompts": 16, "optimizer.learning_rate": 3e-3}),
    uses={"init_from": tapping.START},
)
BOTH = rljax.runtime.in_phases(taps=grpo(10, single_taps=True), episodes=grpo(30, single_taps=False))

CLAIM = Claim(
    paper="Mobile-R1",
    statement=(
        "After GRPO on single labelled actions, GRPO on whole episodes teaches better recovery from mistakes than more "
        "training on single actions."
    ),
    task=(
        "Three-page forms in `screens`, where a wrong tap opens a dialog. The labelled episodes seldom contain a "
        "dialog."
    ),
    arms=[
        Arm("stage three", BOTH, uses={"init_from": FORMAT}, tokens=TOKENS),
        Arm("more of stage two", grpo(80, single_taps=True), uses={"init_from": FORMAT}, tokens=TOKENS),
    ],
    figure="Fraction of held-out forms that are finished after a forced wrong tap",
    metric="eval/pass@1",
    rule=Beats(0.05),
    versions=3,
    note=(
        "Both arms sample equally many tokens, so the baseline continues with stage two, whereas the paper's baseline "
        "stops. The environment stands in for the paper's judge. A response is only a tap, so there is no format "
        "reward. A likely reason for the result is that a label for each tap is more informative than one reward for "
        "an episode."
    ),
)
