"""GUI-G1: Understanding R1-Zero-Like Training for Visual Grounding in GUI Agents, arXiv:2505.15810."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import tapping


def arm(name: str, **weights: float) -> Arm:
    settings = {f"rewards.box.{part}": weight for part, weight in weights.items()}
    config = tapping.of_boxes(settings | {"steps": 200, "eval.samples": 8})
    return Arm(name, config, uses={"init_from": tapping.START})


CLAIM = Claim(
    paper="GUI-G1",
    statement=(
        "Adding rewards for a box's IoU and the closeness of its edges to a reward for hits gives boxes that fit their "
        "targets better."
    ),
    task="`screens`: predict the bounding box of the red button. A box of any size can count as a hit.",
    arms=[arm("GUI-G1"), arm("hits alone", iou=0.0, edges=0.0)],
    figure="The mean IoU of held-out boxes with their targets",
    metric="eval/logged/box/iou",
    rule=Beats(0.02),
    methods=["gui_g1"],
    versions=7,
    shows=["eval/logged/box/hit", "eval/logged/box/area"],
    note=(
        "Both arms use GUI-G1's loss, for 200 steps. With 100 steps, the claim does not hold (a lead of 0.025 on seeds "
        "0 to 2, where twice the standard error is 0.026). The paper's effects on box size do not appear. On the "
        "search seed, boxes have 1.64 times their target's area under hits alone (the paper's shrink), 1.37 under "
        "GUI-G1, and 1.17 under IoU alone (the paper's grow). There, IoU alone also fits best: 0.72 against GUI-G1's "
        "0.60, with 89% hits against 92%."
    ),
)
