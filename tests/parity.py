"""The cases that rljax shares with TRL and rlax. Their results are kept in parity.json, so the suite needs neither.

To make that file anew: `python tests/parity.py TRL_PYTHON RLAX_PYTHON`, with interpreters that have the requirements
of third_party/.
"""

import json
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

import rljax
from rljax.policies import making

RECORDED = pathlib.Path(__file__).with_name("parity.json")
_RNG = np.random.default_rng(0)
_OLD = -0.7 - _RNG.random((8, 5))
ARRAYS = {
    "mask": np.arange(5) < np.array([[5], [1], [3], [2], [4], [5], [2], [3]]),
    "old_logprobs": _OLD,
    "logprobs": _OLD + _RNG.uniform(-0.5, 0.5, (8, 5)),
    "ref_logprobs": _OLD + _RNG.uniform(-0.5, 0.5, (8, 5)),
}
REWARDS = [[1.0, 0, 0, 0.5, 0, 1, 1, 0], [0.0, 3, 1, 2, 5, 5, 0, 1]]
_GRPO = {"loss_type": "grpo", "epsilon": 0.2}
# Our method and changes to it, then TRL's trainer and its settings.
ONLINE = {
    "grpo": ({"recipe.losses.kl.coef": 0.04}, "GRPO", _GRPO | {"beta": 0.04, "use_bias_correction_kl": False}),
    "dapo": ({"recipe.derive.rewards.factor": 0}, "GRPO", {"loss_type": "dapo", "epsilon_high": 0.28}),
    "cispo": ({"recipe.derive.rewards.factor": 0}, "GRPO", {"loss_type": "cispo", "epsilon_high": 1.2}),
    "dr_grpo": ({}, "GRPO", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "lite_ppo": ({}, "GRPO", {"loss_type": "bnpo", "scale_rewards": "batch"}),
    "gspo": ({}, "GRPO", _GRPO | {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}),
    "sapo": ({}, "GRPO", {"loss_type": "sapo"}),
    "gdpo": ({}, "GRPO", _GRPO | {"multi_objective_aggregation": "normalize_then_sum"}),
    "rloo": ({"recipe.derive.rewards.beta": 0}, "RLOO", {"beta": 0.0}),
}
_TEXTS = [("The sky is", " blue", " a long way off"), ("2 + 2 =", " four, I think", " 5"), ("Go", " on", " off")]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in _TEXTS]
ROWS = {
    "pairs": PAIRS,
    "completions": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS],
    "labels": [{"prompt": x["prompt"], "completion": x["rejected"], "label": i != 1} for i, x in enumerate(PAIRS)],
    "chats": [
        {
            side: [{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x[side]}]
            for side in ("chosen", "rejected")
        }
        | {"margin": i / 2}
        for i, x in enumerate(PAIRS)
    ],
}
_BOTH = ["policy", "reference"]
# Our variant and changes to it, then TRL's trainer, its rows, its settings, and the models.
OFFLINE = {
    "sft": ("sft", {}, "SFT", "completions", {}, ["policy"]),
    "dpo": ("dpo", {}, "DPO", "pairs", {}, _BOTH),
    "dpo_per_token": (
        "dpo", {"recipe.losses.policy.per_token": True}, "DPO", "pairs", {"loss_type": ["sigmoid_norm"]}, _BOTH
    ),
    "ipo": ("ipo", {}, "DPO", "pairs", {"loss_type": ["ipo"]}, _BOTH),
    "kto": ("kto", {"recipe.losses.policy.undesirable": 1.3}, "KTO", "labels", {"undesirable_weight": 1.3}, _BOTH),
    "kto_swapped": ("kto", {}, "KTO", "labels", {}, _BOTH[::-1]),  # in one of the two, the KL estimate is above zero
    "bradley_terry": (
        "bradley_terry", {"recipe.losses.ranking.centring": 0.1},
        "Reward", "chats", {"center_rewards_coefficient": 0.1}, ["scorer"]
    ),
}  # fmt: skip
TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token + '\\n' }}{% endfor %}"


def model(name):
    config = rljax.text_config("smoke", settings={"model.chat_template": TEMPLATE}).model
    policy = making.of_config(config, scorer=name == "scorer").policy
    return policy.holding(*policy.init(rljax.mesh.single(), int(name == "reference"))), policy.tokenizer


def _rounded(text):
    return float(f"{float(text):.7g}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        for part in (*_BOTH, "scorer"):
            rljax.models.export(*model(part), folder / part)
        job = ROWS | {"arrays": {key: x.tolist() for key, x in ARRAYS.items()}, "rewards": REWARDS, "group_size": 4}
        job |= {"online": {k: x[1:] for k, x in ONLINE.items()}, "offline": {k: x[2:] for k, x in OFFLINE.items()}}
        (folder / "job.json").write_text(json.dumps(job))
        results = {}
        for peer, python in zip(("trl", "rlax"), sys.argv[1:], strict=True):
            subprocess.run([python, RECORDED.parents[1] / f"third_party/{peer}_losses.py", folder], check=True)
            results[peer] = json.loads((folder / f"{peer}.json").read_text(), parse_float=_rounded)
    RECORDED.write_text(json.dumps(results) + "\n")
