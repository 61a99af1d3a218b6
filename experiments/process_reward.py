"""A process reward model from the step labels in `data.path`. Its eval/score is ProcessBench's F1.

`data.eval_path` may be one of ProcessBench's files as it is. The defaults are for one GPU.
"""

from typing import Any

from ml_collections import ConfigDict

import rljax


def made_up_steps(split: str) -> list[dict[str, Any]]:
    """Solutions of two steps, as ProcessBench has them: `label` is the first wrong step, or -1 if none is."""
    rows = []
    for n in range(4) if split == "test" else range(4, 20):
        first_wrong = (-1, 0, -1, 1)[n % 4]
        doubled = 2 * n + 1 if first_wrong == 0 else 2 * n
        total = doubled + 2 if first_wrong == 1 else doubled + 1
        steps = [f"Twice {n} is {doubled}.", f"One more is {total}."]
        rows.append({"problem": f"What is 2 * {n} + 1?", "steps": steps, "label": first_wrong})
    return rows


def get_config(variant: str = "") -> ConfigDict:
    return rljax.text_config(
        variant,
        method="prm",
        source=rljax.bind(rljax.data.from_hub, name="trl-lib/math_shepherd"),
        smoke_source=made_up_steps,
        settings={
            "steps": 200,
            "data.chat": True,
            "data.max_tokens": 4096,
            "rollout.prompts": 16,
            "optimizer.learning_rate": 2e-5,
            "optimizer.schedule": "linear",
            "optimizer.warmup_steps": 5,
            "eval.tasks": 0,
        },
        method_settings={"implicit_prm": {"optimizer.learning_rate": 2e-6}},
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
