"""ALVINN: An Autonomous Land Vehicle in a Neural Network (Pomerleau, 1988)."""

import rljax
from rljax.claims import Arm, Claim, Matches, Trial
from rljax.experiments.papers.tasks import control
from rljax.types import Metrics

DEMONSTRATIONS = control.recording(control.Walker, control.Rooms, 100, {})
CLONE = control.config("bc", control.OFFLINE, env=control.Rooms)


def script(trial: Trial) -> Metrics:
    """The script's own score, without the noise of its demonstrations, on the episodes that the clone meets."""
    with rljax.Run(control.playing(control.Walker, control.Rooms, {"seed": trial.seed}), trial.folder) as run:
        return {"eval/score": run.evaluate()["score"]}


CLAIM = Claim(
    paper="ALVINN",
    statement="A small network trained on examples of good steering does as well as a programmed controller.",
    task="Go to a goal in two rooms and stay there, from 100 noisy episodes of a script that knows the way.",
    arms=[Arm("Clone", CLONE, uses={"data.path": DEMONSTRATIONS}), Arm("Script", measure=script)],
    figure=control.IN_ROOMS,
    rule=Matches(1.0, learns=15.0),
    methods=["control:bc"],
    note="A point that observes its position stands in for the paper's vehicle and camera.",
)
