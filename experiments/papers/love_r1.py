"""LOVE-R1: Advancing Long Video Understanding with an Adaptive Zoom-in Mechanism, arXiv:2509.24786."""

import statistics
from typing import NamedTuple

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments import clips, screens
from rljax.experiments.papers.tasks import tapping


class State(NamedTuple):
    viewing: clips.Viewing
    zoom_alone: bool


class Decoupled:
    """`clips.Clips`, in which a task that is a `zoom_alone` has one turn. That earns 1 if its span has the sign."""

    whole = clips.Clips()

    def reset(self, task: Row, seed: int) -> tuple[State, str]:
        viewing, overview = self.whole.reset(task, seed)
        return State(viewing, task.get("zoom_alone", False)), overview

    def step(self, state: State, action: str) -> Step:
        if state.zoom_alone:
            found = state.viewing.sign.frame in clips.ZOOMS.get(f" {action.strip()}", ())
            return Step(state, "", float(found), done=True, solved=found)
        step = self.whole.step(state.viewing, action)
        return step._replace(state=state._replace(viewing=step.state))


def tasks(split: str, kind: str, max_turns: int, *, zooms: bool = False, validation: bool = False) -> list[Row]:
    """With `zooms`, every second training task is a zoom alone."""
    whole = Decoupled.whole
    if split == "test":
        return whole.tasks("validation" if validation else "test")
    if kind == "episodes":
        return rljax.envs.record(whole, whole.demonstrate, whole.tasks(split), 4096, max_turns)
    return [task | {"zoom_alone": zooms and index % 2 == 0} for index, task in enumerate(whole.tasks(split))]


CONFIG = rljax.text_config(env=Decoupled, source=tasks, settings=clips.SETTINGS | tapping.QUIET)
START = Arm("clips start", screens.imitation(CONFIG, steps=400))


def arm(name: str, zooms: bool) -> Arm:
    config = rljax.config.override(CONFIG, {"steps": 30, "data.source.zooms": zooms, "eval.samples": 4})
    return Arm(name, config, uses={"init_from": START})


def uniform_frames(trial: Trial) -> dict[str, float]:
    """The expected score of a perfect reader who spends an episode's two images on evenly spaced full-size frames."""
    shown = range(0, clips.FRAMES, clips.FRAMES // (2 * clips.SPAN))
    held_out = Decoupled.whole.tasks("validation" if trial.searching else "test")
    signs = [Decoupled.whole.reset(task, 0)[0].sign for task in held_out]
    return {"eval/pass@1": statistics.fmean(1 if sign.frame in shown else 1 / len(clips.PATTERNS) for sign in signs)}


CLAIM = Claim(
    paper="LOVE-R1",
    statement=(
        "Training the zoom as a separate step with its own reward answers more questions than rewarding only the "
        "answer. Zooming also beats evenly spaced frames, with the same number of tokens."
    ),
    task="`clips`, where a detail is visible only after zooming in on its frame. Chance accuracy is 25%.",
    arms=[arm("LOVE-R1", zooms=True), arm("answers alone", zooms=False), Arm("uniform frames", measure=uniform_frames)],
    figure="Fraction of held-out questions that are answered correctly",
    metric="eval/pass@1",
    rule=Beats(0.03),
    versions=2,
    note=(
        "As in the authors' code, tasks with a labelled time span form their own groups, and the other tasks reward "
        "only the answer. Only LOVE-R1 has those labels. Here an episode has one zoom of a fixed length, and no "
        "reasoning. A program that makes no mistakes reads the uniform frames, so no trained model could do better "
        "with them. Zooming beats uniform frames, but the zoom's own reward adds nothing. A likely reason is that the "
        "answer is easy after a good zoom, so the answer's reward already says much about the zoom."
    ),
)
