"""The methods that a variant can name, which are the rows of `rljax list`."""

import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ml_collections import ConfigDict

from rljax.recipes import _offline, _online
from rljax.recipes.agents import (
    _archer,
    _learned_credit,
    _recorded,
    _retrying,
    _self_verification,
    _token_values,
    _tool_use,
    _trees,
    _turn_credit,
)
from rljax.recipes.policy_gradient import (
    _baselines,
    _contrastive,
    _distillation,
    _exploration,
    _guidance,
    _lagged,
    _masking,
    _objectives,
    _replay,
    _several_rewards,
    _shaped_sft,
    _shaping,
    _stale,
    _t1,
    _unimitated,
)
from rljax.recipes.preference import _align_distil, _brpo, _rankings, _sampled_pairs, _written_pairs
from rljax.recipes.process import (
    _judged_parts,
    _prime,
    _process_models,
    _rest_mcts,
    _rlfr,
    _self_training,
    _step_apo,
    _step_credit,
)
from rljax.recipes.reward_models import _cooper, _multi_attribute, _polar, _salmon, _scorers, _vpl
from rljax.recipes.roles import _comas, _osp, _spark, _ssp, _urpo
from rljax.recipes.vision import _acting, _grounding, _papo, _sophia

Settings = Mapping[str, object]  # config values by dotted key


class Method(NamedTuple):
    """A named method. Whatever a config needs to know about one method belongs here, and not in the config's builder.

    Attributes:
      recipe: makes the method's recipe.
      paper: its title or its arXiv number.
      experiment: a shipped experiment that runs the method.
      settings: the method's defaults for keys outside the recipe. An experiment's own settings override them.
      smoke_settings: values that a `smoke` run needs in order to learn anything from a random model.
      smoke_limits: upper limits on the method's own sizes in a `smoke` run.
      env_recipe: replaces `recipe` in an experiment that has an environment.
    """

    recipe: Callable[[], ConfigDict]
    paper: str
    experiment: str = "arithmetic"
    settings: Settings = types.MappingProxyType({})
    smoke_settings: Settings = types.MappingProxyType({})
    smoke_limits: Mapping[str, int] = types.MappingProxyType({})
    env_recipe: Callable[[], ConfigDict] | None = None


# A random model writes no readable score or question, so all its responses get the same reward and no gradient.
_ENTROPY_BONUS = {"recipe.losses.entropy.coef": 0.01}

METHODS = {
    "grpo": Method(_online.grpo, "DeepSeekMath, arXiv:2402.03300"),
    "ppo": Method(_online.ppo, "Proximal Policy Optimization Algorithms, arXiv:1707.06347"),
    "rloo": Method(_baselines.rloo, "Back to Basics, arXiv:2402.14740"),
    "reinforce_pp": Method(_baselines.reinforce_pp, "REINFORCE++, arXiv:2501.03262"),
    "remax": Method(_baselines.remax, "ReMax, arXiv:2310.10505"),
    "dr_grpo": Method(_baselines.dr_grpo, "Understanding R1-Zero-Like Training, arXiv:2503.20783"),
    "lite_ppo": Method(_baselines.lite_ppo, "Part I: Tricks or Traps?, arXiv:2508.08221"),
    "opo": Method(_baselines.opo, "On-Policy RL with Optimal Reward Baseline, arXiv:2505.23585"),
    "gdpo": Method(_baselines.gdpo, "GDPO, arXiv:2601.05242"),
    "max_rl": Method(_baselines.max_rl, "Maximum Likelihood Reinforcement Learning, arXiv:2602.02710"),
    "dapo": Method(_objectives.dapo, "DAPO, arXiv:2503.14476"),
    "gspo": Method(_objectives.gspo, "Group Sequence Policy Optimization, arXiv:2507.18071"),
    "cispo": Method(_objectives.cispo, "MiniMax-M1, arXiv:2506.13585"),
    "sapo": Method(_objectives.sapo, "Soft Adaptive Policy Optimization, arXiv:2511.20347"),
    "dppo": Method(_objectives.dppo, "Rethinking the Trust Region, arXiv:2602.04879"),
    "rec": Method(_objectives.rec, "Group-Relative REINFORCE Is Secretly an Off-Policy Algorithm"),
    "opmd": Method(_objectives.opmd, "Kimi k1.5, arXiv:2501.12599"),
    "asymre": Method(_objectives.asymre, "Asymmetric REINFORCE for off-Policy Reinforcement Learning"),
    "mdpo": Method(_objectives.mdpo, "Mirror Descent Policy Optimization, arXiv:2005.09814"),
    "rover": Method(_objectives.rover, "Random Policy Valuation is Enough for LLM Reasoning"),
    "pacs": Method(_contrastive.pacs, "Implicit Actor Critic Coupling via a Supervised Learning Framework"),
    "drpo": Method(_contrastive.drpo, "DRPO: Efficient Reasoning via Decoupled Reward Policy Optimization"),
    "p3o": Method(_contrastive.p3o, "Pairwise Proximal Policy Optimization, arXiv:2310.00212"),
    "copg": Method(_contrastive.copg, "Contrastive Policy Gradient, arXiv:2406.19185"),
    "nlpo": Method(_masking.nlpo, "Is Reinforcement Learning (Not) for Natural Language Processing, arXiv:2210.01241"),
    "remix": Method(_replay.remix, "Squeeze the Soaked Sponge"),
    "rorecomp": Method(_replay.rorecomp, "RoRecomp: Enhancing Reasoning Efficiency"),
    "pass_at_k": Method(_exploration.pass_at_k, "Pass@k Training, arXiv:2508.10751"),
    "mgpo": Method(_exploration.mgpo, "Tiny Model, Big Logic (VibeThinker-1.5B)"),
    "psr": Method(_exploration.psr, "The Surprising Effectiveness of Negative Reinforcement"),
    "nsr": Method(_exploration.nsr, "The Surprising Effectiveness of Negative Reinforcement"),
    "w_reinforce": Method(_exploration.w_reinforce, "The Surprising Effectiveness of Negative Reinforcement"),
    "copo": Method(_exploration.copo, "COPO, arXiv:2508.04138"),
    "self": Method(_exploration.self, "The Reasoning Boundary Paradox"),
    "pf_ppo": Method(_exploration.pf_ppo, "Policy Filtration in RLHF"),
    "t1": Method(_t1.t1, "Advancing Language Model Reasoning through RL, arXiv:2501.11651"),
    "chord": Method(_guidance.chord, "On-Policy RL Meets Off-Policy Experts"),
    "ghpo": Method(_guidance.ghpo, "GHPO: Adaptive Guidance"),
    "seele": Method(_guidance.seele, "Staying in the Sweet Spot"),
    "prefix_rl": Method(_guidance.prefix_rl, "Reuse your FLOPs"),
    "pope": Method(_guidance.pope, "POPE: Learning to Reason on Hard Problems"),
    "calibrl": Method(_unimitated.calibrl, "Controllable Exploration in Hybrid-Policy RLVR"),
    "bepa": Method(_unimitated.bepa, "From Off-Policy to On-Policy, arXiv:2601.05787"),
    "opd": Method(_distillation.opd, "On-Policy Distillation (Thinking Machines, 2025)"),
    "sdft": Method(_distillation.sdft, "Self-Distillation Enables Continual Learning, arXiv:2601.19897"),
    "laser": Method(_shaping.laser, "Learn to Reason Efficiently with Adaptive Length-based Reward Shaping"),
    "kimi_length": Method(_shaping.kimi_length, "Kimi k1.5, arXiv:2501.12599"),
    "hapo": Method(_shaping.hapo, "HAPO: Training Language Models to Reason Concisely"),
    "par": Method(_shaping.par, "Reward Shaping to Mitigate Reward Hacking in RLHF"),
    "curiosity": Method(_shaping.curiosity, "Curiosity-driven Red-teaming for Large Language Models"),
    "constrained_rlhf": Method(_several_rewards.constrained_rlhf, "Confronting Reward Model Overoptimization"),
    "dynamic_weights": Method(
        _several_rewards.dynamic_weights, "Multi-Objective Alignment Through Dynamic Reward Weighting"
    ),
    "tis": Method(_stale.tis, "Yao et al. 2025, on truncated importance sampling"),
    "decoupled_ppo": Method(_stale.decoupled_ppo, "AReaL, arXiv:2505.24298"),
    "vcpo": Method(_stale.vcpo, "Stable Asynchrony"),
    "oapl": Method(_lagged.oapl, "KARL, arXiv:2603.05218"),
    "sft": Method(_offline.sft, "InstructGPT, arXiv:2203.02155", "sft", env_recipe=_recorded.cloning),
    "shaped_sft": Method(_shaped_sft.shaped_sft, "Diversity or Precision?, arXiv:2512.22955", "sft"),
    "dpo": Method(_offline.dpo, "Direct Preference Optimization, arXiv:2305.18290", "preference"),
    "ipo": Method(_written_pairs.ipo, "A General Theoretical Paradigm, arXiv:2310.12036", "preference"),
    "slic": Method(_written_pairs.slic, "SLiC-HF, arXiv:2305.10425", "preference"),
    "kto": Method(_written_pairs.kto, "KTO, arXiv:2402.01306", "preference"),
    "orpo": Method(_written_pairs.orpo, "ORPO, arXiv:2403.07691", "preference"),
    "simpo": Method(_written_pairs.simpo, "SimPO, arXiv:2405.14734", "preference"),
    "madpo": Method(_written_pairs.madpo, "Margin Adaptive DPO", "preference"),
    "pro": Method(_rankings.pro, "Preference Ranking Optimization, arXiv:2306.17492", "preference"),
    "tpo": Method(_rankings.tpo, "Multi-branch & Multi-step Preference Trees", "preference"),
    "reward_augmented_dpo": Method(_rankings.reward_augmented_dpo, "Reward-Augmented Data", "preference"),
    "a_lol": Method(_rankings.a_lol, "Advantage-based Offline Policy Gradients, arXiv:2305.14718", "preference"),
    "dpa": Method(_rankings.dpa, "Directional Preference Alignment, arXiv:2402.18571", "preference"),
    "rso": Method(_sampled_pairs.rso, "Statistical Rejection Sampling, arXiv:2309.06657", "preference"),
    "iterative_dpo": Method(_sampled_pairs.iterative_dpo, "RLHF Workflow, arXiv:2405.07863", "preference"),
    "dno": Method(_sampled_pairs.dno, "Direct Nash Optimization, arXiv:2404.03715", "preference"),
    "align_distil": Method(_align_distil.align_distil, "AlignDistil, arXiv:2503.02832", "preference"),
    "brpo": Method(_brpo.brpo, "Writing-Zero, arXiv:2506.00103", "preference"),
    "bradley_terry": Method(_scorers.bradley_terry, "InstructGPT, arXiv:2203.02155", "reward_model"),
    "crm": Method(_scorers.crm, "Two Minds Better Than One", "reward_model"),
    "vpl": Method(_vpl.vpl, "Variational Preference Learning, arXiv:2408.10075", "reward_model"),
    "multi_attribute": Method(_multi_attribute.multi_attribute, "HelpSteer2, arXiv:2406.08673", "ratings"),
    "salmon": Method(_salmon.salmon, "SALMON, arXiv:2310.05910", "ratings"),
    "polar": Method(_polar.polar, "Pre-Trained Policy Discriminators, arXiv:2507.05197", "ratings"),
    "cooper": Method(_cooper.cooper, "Cooper: Co-Optimizing Policy and Reward Models"),
    "turn_ppo": Method(_turn_credit.turn_ppo, "RAGEN, arXiv:2504.20073", "maze"),
    "gigpo": Method(_turn_credit.gigpo, "Group-in-Group Policy Optimization, arXiv:2505.10978", "maze"),
    "loop": Method(_turn_credit.loop, "RL for Long-Horizon Interactive LLM Agents, arXiv:2502.01600", "maze"),
    "salt": Method(_turn_credit.salt, "SALT: Step-level Advantage Assignment, arXiv:2510.20022", "maze"),
    "empg": Method(_turn_credit.empg, "Entropy-Modulated Policy Gradients, arXiv:2509.09265", "maze"),
    "g_ra": Method(_turn_credit.g_ra, "Gated Rewards, arXiv:2508.10548", "tools"),
    "igpo": Method(_turn_credit.igpo, "Information Gain-based Policy Optimization, arXiv:2510.14967", "tools"),
    "spa": Method(
        _learned_credit.spa,
        "SPA-RL: Stepwise Progress Attribution, arXiv:2505.20732",
        "maze",
        smoke_limits={"recipe.estimator.steps": 1},
    ),
    "oprl": Method(_learned_credit.oprl, "Online Process Reward Learning (iStar), arXiv:2509.19199", "maze"),
    "portool": Method(_trees.portool, "PORTool, arXiv:2510.26020", "tools"),
    "best_first_iteration": Method(_trees.best_first_iteration, "BFS-Prover-V2, arXiv:2509.06493", "maze"),
    "toolrl": Method(
        _tool_use.toolrl,
        "ToolRL, arXiv:2504.13958",
        "tools",
        smoke_settings={"recipe.collect.task_weight": 1.0},  # a random model never earns ToolRL's own reward
    ),
    "score": Method(_retrying.score, "Training Language Models to Self-Correct, arXiv:2409.12917", "gsm8k"),
    "rise_introspection": Method(_retrying.rise_introspection, "Recursive Introspection, arXiv:2407.18219", "gsm8k"),
    "rise_verification": Method(_self_verification.rise_verification, "Trust, But Verify, arXiv:2505.13445", "gsm8k"),
    "archer": Method(
        _archer.archer,
        "ArCHer, arXiv:2402.19446",
        "maze",
        smoke_limits={"recipe.critic_model.batch": 8, "recipe.critic_model.steps": 2, "recipe.critic_model.warmup": 1},
    ),
    "ilql": Method(_token_values.ilql, "Implicit Language Q-Learning, arXiv:2206.11871", "maze"),
    "mc_returns": Method(_token_values.mc_returns, "LMRL Gym, arXiv:2311.18232", "maze"),
    "filtered_bc": Method(_recorded.filtered_bc, "LMRL Gym, arXiv:2311.18232", "maze"),
    "prm": Method(_process_models.prm, "Let's Verify Step by Step, arXiv:2305.20050", "process_reward"),
    "math_shepherd": Method(_process_models.math_shepherd, "Math-Shepherd, arXiv:2312.08935", "search"),
    "implicit_prm": Method(_process_models.implicit_prm, "Free Process Rewards, arXiv:2412.01981", "process_reward"),
    "vas": Method(_process_models.vas, "Value Augmented Sampling, arXiv:2405.06639", "search"),
    "pure": Method(_step_credit.pure, "Stop Summation, arXiv:2504.15275", "search"),
    "clip_delta": Method(_step_credit.clip_delta, "On Designing Effective RL Reward, arXiv:2410.15115", "search"),
    "pav": Method(_step_credit.pav, "Rewarding Progress, arXiv:2410.08146", "search"),
    "prof": Method(_step_credit.prof, "Beyond Correctness, arXiv:2509.03403", "search"),
    "prime": Method(_prime.prime, "Process Reinforcement through Implicit Rewards, arXiv:2502.01456", "search"),
    "rlfr": Method(_rlfr.rlfr, "RLFR: Extending RL for LLMs with Flow Environment, arXiv:2510.10201", "search"),
    "spo": Method(_step_credit.spo, "Segment Policy Optimization, arXiv:2505.23564", "search"),
    "step_apo": Method(_step_apo.step_apo, "Critical Plan Step Learning, arXiv:2409.08642", "search"),
    "expert_iteration": Method(_self_training.expert_iteration, "RAFT, arXiv:2304.06767", "search"),
    "rest_mcts": Method(_rest_mcts.rest_mcts, "ReST-MCTS*, arXiv:2406.03816", "search"),
    "rest_grpo": Method(_self_training.rest_grpo, "ReST-RL, arXiv:2508.19576", "search"),
    "text2grad": Method(_judged_parts.text2grad, "Text2Grad, arXiv:2505.22338", "topics"),
    "tp_grpo": Method(_judged_parts.tp_grpo, "Good Learners Think Their Thinking, arXiv:2507.23317", "topics"),
    "ppr": Method(
        _judged_parts.ppr,
        "Hybrid Reward Normalization, arXiv:2509.25598",
        "topics",
        smoke_settings={"recipe.collect.bounded": False},  # the reward that `smoke` adds can exceed 1
    ),
    "comas": Method(_comas.comas, "CoMAS, arXiv:2510.08529", "gsm8k", smoke_settings=_ENTROPY_BONUS),
    "ssp": Method(_ssp.ssp, "Search Self-play, arXiv:2510.18821", "tools", smoke_settings=_ENTROPY_BONUS),
    "spark": Method(_spark.spark, "SPARK: Policy And Reward Co-Evolving, arXiv:2509.22624", "gsm8k"),
    "urpo": Method(_urpo.urpo, "URPO, arXiv:2507.17515", "gsm8k"),
    "osp": Method(_osp.osp, "Online Self-Preferring Language Models, arXiv:2405.14103", "gsm8k"),
    "papo": Method(_papo.papo, "Perception-Aware Policy Optimization, arXiv:2507.06448", "shapes"),
    "sophia": Method(_sophia.sophia, "Semi-off-Policy Reinforcement Learning, arXiv:2507.16814", "shapes"),
    "srpo": Method(_acting.srpo, "Self-Referential Policy Optimization, arXiv:2511.15605", "picture_maze"),
    "grape": Method(_acting.grape, "GRAPE, arXiv:2411.19309", "picture_maze"),
    "gui_g1": Method(_grounding.gui_g1, "GUI-G1, arXiv:2505.15810", "screens"),
}

# Methods that were built from an abstract or a description of their paper, and not checked against its authors' code.
FROM_DESCRIPTION = frozenset(
    {
        "bepa", "brpo", "clip_delta", "comas", "copg", "crm", "dno", "dpa", "dragon", "g_ra", "mgpo", "multi_attribute",
        "oapl", "opmd", "osp", "p3o", "pav", "polar", "pope", "portool", "ppr", "prdp", "prefix_rl", "remix",
        "rorecomp", "salt", "score", "seele", "seppo", "shaped_sft", "sophia", "t1", "tp_grpo", "tpo", "urpo",
        "control:aloe", "control:decision_transformer", "control:diffusion_bc", "control:ippo", "control:ota",
        "control:recoil",
    }
)  # fmt: skip
