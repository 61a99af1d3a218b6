"""The manual's Python runs, and its commands name only what exists."""

import argparse
import pathlib
import re
import shlex

import pytest
from helpers import call, collected, lines, played

import rljax
from rljax import experiment_files
from rljax.cli import entry, main
from rljax.runtime import phases

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RUN = set()
RUN_AS_FILES = {"tutorial.md", "parts.md"}
# The tests of these pages' subjects run their Python.
RUN_ELSEWHERE = {
    "extending.md", "using-agents.md", "datasets.md", "phases.md", "judges.md", "judging-parts.md", "reward-models.md",
    "roles.md", "task-pool.md", "forks.md", "control.md",
}  # fmt: skip


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def examples(page):
    """Gives a test the names that a page's Python leaves behind."""
    RUN.add(page)

    @pytest.fixture
    def fixture(tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        if page == "models.md":  # tests/models has the real one
            rljax.models.export(*rljax.models.from_scratch(), "HuggingFaceTB/SmolLM2-135M-Instruct")
        names = {}
        exec("\n".join(blocks(ROOT / "docs" / page, "python")), names)
        return names

    return fixture


architecture, checker, configs = map(examples, ("architecture.md", "math-checker.md", "configs.md"))
agents, environments, existing = map(examples, ("agents.md", "environments.md", "existing.md"))
from_trl, models, preferences = map(examples, ("from-trl.md", "models.md", "preferences.md"))
rewards, search, tasks = map(examples, ("rewards.md", "search.md", "tasks.md"))
chat, checkpoints, claims, own = map(examples, ("chat.md", "checkpoints.md", "claims.md", "own.md"))
vision = examples("vision.md")
denoisers = examples("denoisers.md")
own_agent, tabular = map(examples, ("control-own.md", "control-tabular.md"))
# A config that each of the other pages on control makes, and the class of its agent or outermost wrapper.
CONTROL_CONFIGS = [
    ("control-costs.md", "fenced", "Fence"),
    ("control-demonstrations.md", "near", "NearGoal"),
    ("control-environments.md", "lamp", "PPO"),
    ("control-goals.md", "slider", "Hindsight"),
    ("control-models.md", "informed", "Informed"),
    ("control-players.md", "with_a_script", "MAPPO"),
    ("control-rewards.md", "curious", "Novelty"),
    ("control-rewards.md", "taught", "Upright"),
]
RUN.update(page for page, _, _ in CONTROL_CONFIGS)
offline = examples("control-offline.md")


def test_every_page_with_python_is_run():
    assert {page.name for page in PAGES if blocks(page, "python")} == RUN | RUN_AS_FILES | RUN_ELSEWHERE


def test_the_lamp_is_read_from_its_picture(vision):
    assert lines("runs/lamps")[-1]["eval/score"] > 0.8  # words alone would give a half


def test_a_denoiser_of_ones_own_is_trained_and_sampled(denoisers):
    config = denoisers["get_config"]("smoke")
    rljax.train(config, "run")
    assert lines("run/rl")[-1]["grad_norm"] > 0
    assert rljax.runtime.sample_denoiser("run", model=config.phases.rl.model.make).shape == (1, 8, 2)


def test_every_key_of_a_denoiser_is_described():
    pages = (ROOT / "docs/denoisers.md").read_text() + (ROOT / "docs/configs.md").read_text()
    for key, _ in rljax.config.leaves(rljax.denoiser_config()):
        if not key.startswith("recipe."):
            assert re.search(rf"[`.]{key.split('.')[-1]}[`=]", pages), key


def test_the_recipe_is_grpo(architecture):
    assert architecture["recipe"] == rljax.recipes.grpo()


def test_the_reply_is_read_into_its_parts(chat):
    assert (chat["reply"].reasoning, chat["reply"].calls) == ("Ask.", (("weather", {"city": "Oslo"}),))


def test_the_checker_says_what_the_comment_does(checker):
    assert checker["scores"] == [1.0, 0.0, None]


def test_a_run_is_used_from_python(configs):
    assert configs["score"] == lines("runs/a")[-1]["eval/score"] and len(configs["replies"]) == 1
    assert configs["steps"].tolist() == [1, 2] and pathlib.Path("curves.png").exists()


def test_the_branch_goes_on_at_its_own_rate(checkpoints):
    last = lines("runs/slower")[-1]
    assert (last["step"], last["learning_rate"]) == (2, pytest.approx(1e-4))
    assert last["reward/mean"] == lines("runs/first")[-1]["reward/mean"]  # the same weights sampled the same batch


def test_the_experiment_trains(rewards):
    assert rljax.train(rewards["get_config"]("smoke"), "run").train.policy.optimizer.count == 3


def test_the_script_for_users_of_trl_scores_its_samples(from_trl):
    batch = collected(from_trl["get_config"]("smoke"))[2].data
    assert batch.valid.all() and (batch.extras["reward_reward_length"] < 0).all()


def test_the_demonstration_calls_the_tool_and_ends_on_its_result(agents):
    env = rljax.envs.Tools(functions=(agents["stock"],))
    task = agents["questions"]("test", "prompts", env)[0]
    episode = agents["demonstration"](env, task)
    assert episode["finished"] and episode["observations"][1] == [{"role": "tool", "content": task["answer"]}]
    assert agents["right_answer"](episode["actions"], [task["answer"]] * 2) == [0, 1]
    assert "start" in agents["get_config"]("smoke").needs


def test_the_environment_trains_and_the_tool_answers(environments):
    assert rljax.train(environments["get_config"]("smoke"), "run").train.policy.optimizer.count == 3
    assert "Rain in Oslo" in str(played(environments["env"], [call("weather", city="Oslo")])[-1].observation)


def test_the_agent_is_served_and_the_environment_from_trl_is_played(existing):
    assert collected(existing["get_config"]("smoke"))[2].data.valid.all()
    task = {"prompt": [{"role": "user", "content": "Count to 3."}]}
    assert played(existing["env"], [call("add", amount=3), "Done."], task)[-1].reward == 1


@pytest.mark.parametrize(("page", "name", "agent"), CONTROL_CONFIGS)
def test_a_page_on_control_makes_its_agent(page, name, agent):
    names = {}
    exec("\n".join(blocks(ROOT / "docs" / page, "python")), names)
    config = names[name]
    assert type(config.recipe.learner(config).agent).__name__ == agent


def test_the_diffusion_policy_has_its_own_network(offline):
    assert offline["tuned"].model.denoiser.fn is offline["shallow"]


def test_the_four_rooms_are_solved(tabular):
    assert tabular["policy"].shape == (104, 4) and 0.9 < tabular["q"].max() <= 1  # beside the goal, which pays 1


def test_the_control_agent_is_set_up(own_agent):
    config = own_agent["get_config"]("smoke")
    learner = config.recipe.learner(config)
    assert learner.agent.caution == 0.01 and learner.update(learner.init().train, None, 1)[1]["env_steps"] == 64


def test_the_claim_compares_two_arms_that_differ(claims):
    method, baseline = (arm.config.recipe.losses.entropy.coef for arm in claims["CLAIM"].arms)
    assert (method, baseline) == (0.05, 0)


def test_the_judge_is_set_up(preferences):
    config = preferences["get_config"]("smoke")
    assert config.recipe.learner(config).uses("judge")


def test_the_search_finds_what_its_scorer_likes(search):
    (found,) = search["found"]
    assert found.best.tokens.count(1) > 4 and found.tokens == 16 * 8


def test_the_model_is_called_and_sampled(models):
    assert models["logits"].shape[:2] == (1, len(models["ids"])) and models["samples"].tokens.shape == (1, 4, 8)


def test_the_format_rewards_make_a_config(tasks):
    assert rljax.text_config(rewards=tasks["rewards"]).rewards.boxed.weight == 0.1


def test_a_model_of_ones_own_is_trained_left_early_and_loaded(own):
    assert [line["step"] for line in lines("runs/own")] == [0, 1, 2] and lines("runs/own")[-1]["grad_norm"] > 0
    assert own["model"]([[1, 2]]).shape == (1, 2, 6)


def test_grpo_from_its_parts_has_the_figures_of_the_command(tmp_path):
    (code,) = blocks(ROOT / "docs/parts.md", "python")
    names = {}
    exec(code.replace("STEPS = 150", "STEPS = 4"), names)
    main(["train", "--config=toy", "--config.steps=4", f"--workdir={tmp_path}"])
    _, *steps = lines(tmp_path)
    for ours, theirs in zip(names["history"], steps, strict=True):
        assert ours == {key: theirs[key] for key in ours}
    assert names["score"] == steps[-1]["eval/score"] and any(step["grad_norm"] for step in steps)


def test_the_tutorial_trains_from_a_file_of_its_own(tmp_path):
    (code,) = blocks(ROOT / "docs/tutorial.md", "python")
    assert len(code.splitlines()) < 30
    (tmp_path / "tutorial.py").write_text(code)
    flags = [f"--config={tmp_path}/tutorial.py:smoke", "--config.recipe.losses.policy.power=2"]
    main(["train", *flags, f"--workdir={tmp_path / 'run'}"])
    assert all(line["grad_norm"] > 0 and line["rewards/brief"] < 0 for line in lines(tmp_path / "run")[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_name_real_experiments_and_keys(page):
    trained = {}  # the config of each workdir, for the later commands that name only that
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]  # a line may be blank, or only a comment
        if program in ("rljax", "scripts/rljax"):
            entry._COMMANDS[words[0]].add_arguments(parser := argparse.ArgumentParser(allow_abbrev=False))
            rest, overrides = entry._split_overrides(words[1:])
            arguments = vars(parser.parse_args(rest))
            workdir = str(arguments.get("workdir"))
            config = arguments.get("config") or trained.get(workdir, "arithmetic")
            if words[0] == "train" and arguments.get("workdir"):
                trained[workdir] = config
            experiment, variant = experiment_files.split(config)
            if not experiment.endswith(".py"):
                phases.override(experiment_files.load(experiment)(variant), overrides)


def test_every_key_is_described_and_those_for_users_of_trl_exist():
    page = (ROOT / "docs/configs.md").read_text()
    for key, _ in rljax.config.leaves(rljax.text_config()):
        if not key.startswith(("recipe.", "data.format")):
            assert re.search(rf"[`.]{key.split('.')[-1]}`", page), key
    pinned = (ROOT / "tests/surface.json").read_text()
    keys = re.findall(r"`((?:recipe|rollout|optimizer|data|log)\.[\w.]+)", (ROOT / "docs/from-trl.md").read_text())
    assert keys and [key for key in keys if f'"{key}"' not in pinned] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
