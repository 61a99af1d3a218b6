"""A denoiser's run as users meet it: phases, resuming, their own folder, the commands, and mistakes."""

import json

import jax
import numpy as np
import PIL.Image
import pytest
from helpers import lines, untimed

import rljax
from rljax import UsageError
from rljax.cli import main
from rljax.experiments import cifar, digits, pictures, points
from rljax.recipes.denoiser_defaults import DENOISER_METHODS, SHARED_METHODS
from rljax.runtime import load_denoiser, phases, sample_denoiser


def rl_phase(variant, changes=None, experiment=points):
    return rljax.config.override(phases.run_named(experiment.get_config(f"{variant},smoke")), changes or {})


def weights(state):
    return jax.device_get(state.train.policy.params)


@pytest.mark.parametrize(("method", "changes"), [("ddpo", {"staleness": 1}), ("seppo", {})])
def test_it_resumes_exactly_in_either_phase(method, changes, tmp_path):
    config = phases.override(points.get_config(f"{method},smoke"), changes | {"phases.rl.steps": 4})
    whole = rljax.train(config, tmp_path / "whole")
    for stop in (2, 6):
        with rljax.Run(config, tmp_path / "stopped") as run:
            while run.step < stop:
                next(run)
    resumed = rljax.train(config, tmp_path / "stopped")
    jax.tree.map(np.testing.assert_array_equal, weights(resumed), weights(whole))
    for phase in config.phases:
        assert untimed(tmp_path / "stopped" / phase) == untimed(tmp_path / "whole" / phase)
    assert lines(tmp_path / "whole/denoising")[-1]["grad_norm"] > 0


def few_points(split, kind):
    return points.rows(split, kind)[:32]


def test_every_method_is_set_up_and_only_the_language_models_that_fit():
    for method in (*DENOISER_METHODS, *SHARED_METHODS):
        config = rl_phase(method)
        config.data.source = rljax.bind(few_points)
        assert type(config.recipe.learner(config)) is rljax.learners.PolicyLearner
    with pytest.raises(UsageError, match="'critic'"):
        rljax.recipes.for_denoiser(rljax.recipes.ppo())
    config.recipe = rljax.recipes.rloo()
    with pytest.raises(UsageError, match="for_denoiser"):
        config.recipe.learner(config)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    rng = np.random.default_rng(0)
    for label, channel in (("red", 0), ("blue", 2)):
        (root / label).mkdir()
        for index in range(6):
            pixels = rng.integers(50, size=(20 + index, 30, 3), dtype=np.uint8)
            pixels[..., channel] += 200
            PIL.Image.fromarray(pixels).save(root / label / f"{index}.png")
    return root


def test_a_folder_is_learnt_tuned_with_lora_sampled_scored_and_exported(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    unet = ["--config.model.name=unet", "--config.model.args.block_out_channels=(8,)", "--config.model.shape=(4,4,3)"]
    unet += ["--config.model.args.add_attention=False", "--config.model.args.norm_num_groups=2"]
    sizes = ["steps=2", "rollout.prompts=4", "rollout.group_size=2", "sampler.steps=2", "eval.steps=2", "eval.tasks=2"]
    sizes += ["optimizer.learning_rate=0.01", "optimizer.warmup_steps=0", "phases.rl.model.lora_rank=2"]
    sizes += ["phases.rl.model.lora_targets=conv_out", "phases.rl.recipe.minibatches=1"]
    flags = [*unet, *(f"--config.{size}" for size in sizes), f"--config.data.path={folder}"]
    main(["train", "--config=pictures:classifier", *flags, "--config.data.holdout=0.3", "--workdir=run"])

    start = load_denoiser("run", step=2)
    tuned = load_denoiser("run")
    assert tuned.labels == ("blue", "red") and lines("run/rl")[-1]["grad_norm"] > 0
    assert all(np.array_equal(tuned.weights[name], weight) for name, weight in start.weights.items())
    before = sample_denoiser("run", step=2)
    np.testing.assert_allclose(sample_denoiser("run", rlg=0.0), before, atol=1e-5)
    after = sample_denoiser("run")
    assert np.abs(after - before).max() > 1e-3

    main(["sample", "--workdir=run"])
    np.testing.assert_array_equal(PIL.Image.open("samples.png"), rljax.images.grid(after))
    capsys.readouterr()
    main(["eval", "--workdir=run", "--record=scored.jsonl"])
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(lines("run/rl")[-1]["eval/score"])
    assert PIL.Image.open(lines(".", "scored.jsonl")[0]["image"]).size == (4, 4)
    main(["export", "--workdir=run", "--output=exported"])
    np.testing.assert_allclose(sample_denoiser("exported", steps=2, temperature=0.0), after, atol=1e-4)

    for flag, message in (("--prompt=green", "label"), ("--seed=1", "exists"), ("--strength=2", "language model")):
        with pytest.raises(SystemExit, match=message):
            main(["sample", "--workdir=run", flag, *(["--overwrite"] if message != "exists" else [])])
    with pytest.raises(UsageError, match="holds a denoiser"):
        rljax.runtime.load_model("run")


def learner_of(rows, changes=None, method="sft", rewards=()):
    settings = {"model.shape": (2, 2, 1), "model.args.width": 4} | (changes or {})
    config = rljax.denoiser_config(
        method, rewards=rewards, source=lambda split: rows * (split == "train"), settings=settings
    )
    return config.recipe.learner(config)


def test_a_picture_is_the_same_however_it_is_given_and_its_copies_stay_on_one_side():
    pixels = np.array([[0, 255], [255, 0]], np.uint8)
    forms = [pixels, PIL.Image.fromarray(pixels), pixels / 127.5 - 1, np.repeat(pixels[..., None], 3, 2)]
    source = learner_of([{"label": 7, "image": form} for form in [*forms, 255 - pixels]], {"data.holdout": 0.5}).source
    tasks = [*source.tasks, *source.held_out]
    assert sum(np.array_equal(task.clean[0, ..., 0], [[-1, 1], [1, -1]]) for task in tasks) == 4
    assert {task.row["prompt"] for task in tasks} == {"7"}
    assert not {task.clean.tobytes() for task in source.tasks} & {task.clean.tobytes() for task in source.held_out}


GREY = [{"prompt": "a", "image": np.full((2, 2), level, np.uint8)} for level in range(4)]
JPEG = dict(method="flow_grpo", rewards=[rljax.rewards.compressibility])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"image": np.full((2, 2), 16.0)}], {}, "Row 1 .* run from -1 to 1"),
        ([{"sample": np.zeros(3)}], {}, r"shape \(3,\)"),
        ([{"picture": 1}], {}, "only: picture"),
        ([{"prompt": "a"}], {}, "needs an image"),
        (GREY, dict(method="diffusion_dpo"), "'chosen' and a 'rejected'"),
        ([row | {"prompt": f"caption {i}"} for i, row in enumerate(GREY)], {}, "cannot read captions"),
        (GREY, dict(changes={"model.args.widht": 3}), "width"),
        (GREY, dict(changes={"model.shape": ()}), "model.shape"),
        (GREY, dict(method="flow_grpo"), "rewards is empty"),
        (GREY, JPEG | dict(changes={"sampler.noise": 0.0}), "no probability"),
        (GREY, JPEG | dict(changes={"model.process": "diffusion"}), "trained by flow"),
        (GREY, JPEG | dict(changes={"rollout.group_size": 1}), "group_size is 1"),
        ([{"sample": [x]} for x in range(4)], JPEG | dict(changes={"model.shape": (1,)}), "needs images"),
        (GREY, dict(method="ddpo", rewards=[rljax.rewards.class_probability]), "two labels"),
    ],
)
def test_mistakes_are_named_at_the_start(rows, options, message):
    with pytest.raises(UsageError, match=message):
        learner_of(rows, **options)


def test_a_chosen_picture_is_not_held_out_in_one_pair_and_trained_on_in_another():
    pairs = [{"chosen": one["image"], "rejected": other["image"]} for one in GREY for other in GREY]
    source = learner_of(pairs, method="diffusion_dpo").source
    trained, held_out = ({task.clean[0].tobytes() for task in split} for split in (source.tasks, source.held_out))
    assert (len(trained), len(held_out)) == (3, 1)


def test_an_experiments_settings_outrank_the_papers_and_reach_the_right_phases():
    settings = {"sampler.noise": 0.9, "mesh.fsdp": 2, "steps": 7, "init_from": "earlier"}
    first, second = rljax.denoiser_config("dance_grpo", settings=settings, pretraining={}).phases.values()
    assert (second.sampler.noise, second.sampler.growing, second.steps, second.init_from) == (0.9, False, 7, "")
    assert (first.mesh.fsdp, first.steps, first.init_from) == (2, 100, "earlier")
    assert rljax.denoiser_config("tis").sampler.summed


def test_lora_is_refused_on_a_network_that_was_never_trained():
    with pytest.raises(UsageError, match="has not been trained"):
        learner_of(GREY, {"model.lora_rank": 2}).init()


def test_changed_pixels_change_the_fingerprint():
    brighter = [row | {"image": row["image"] + 9} for row in GREY]
    assert learner_of(GREY).fingerprint() == learner_of(GREY).fingerprint() != learner_of(brighter).fingerprint()


def test_the_digits_judge_gives_no_reward_and_shares_no_example_with_the_classifier():
    assert phases.run_named(digits.get_config()).rewards.judge.weight == 0
    parts = [{picture.tobytes() for picture in digits.digits(part)[0]} for part in ("reward", "judge", "test")]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 1797
    held_out, labels = digits.digits("test")
    assert (digits.judged(held_out) == labels).mean() > 0.97


@pytest.mark.parametrize("experiment", [cifar, pictures])
def test_the_smoke_variants_need_no_download_and_no_folder(experiment):
    config = rl_phase("jpeg", experiment=experiment)
    assert list(config.recipe.learner(config).source.scorer.stages) == ["jpeg"]
