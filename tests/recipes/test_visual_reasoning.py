"""PAPO and SOPHIA, against their formulas."""

import jax
import numpy as np
import PIL.Image
import pytest
from formulas import advantages, losses, same, slope
from helpers import collect, started

import rljax
from rljax import images
from rljax.errors import UsageError
from rljax.recipes.vision import _papo

WHITE = images.as_text(PIL.Image.new("RGB", (16, 16), "white"))
BLACK = images.as_text(PIL.Image.new("RGB", (16, 16), "black"))
RED = images.as_text(PIL.Image.new("RGB", (16, 16), "red"))


def pictures(split):
    return [{"prompt": f"{tag}{'a' if split == 'train' else 'b'}="} for tag in (WHITE, RED)]


def ends_in_b(completions, **_):
    return [float(text.endswith("b")) for text in completions]


def config_of(method, changes=None):
    settings = {
        "model.name": "scratch",
        "model.alphabet": "abc=",
        "model.image_size": 16,
        "model.encoder": "frozen",
        "model.scratch": {"num_hidden_layers": 1, "vision_config": {"patch_size": 4}},
        "rollout.prompts": 2,
        "rollout.group_size": 2,
        "rollout.max_new_tokens": 6,
    }
    return rljax.text_config(method, source=pictures, rewards=[ends_in_b], settings=settings | (changes or {}))


def test_the_perception_bonus_and_its_gradient_by_hand():
    seen = np.float32([-1, -1, -3, -1, -5])
    blinded = np.float32([-1, -2, -2, -13, -1])  # the last two are past the limit of 10
    same(losses.perception_bonus(seen, blinded), [0, -1 / np.e, 2 - np.e, -10, -10])
    same(slope(lambda x: losses.perception_bonus(x, blinded), seen), [0, 1 / np.e - 1, np.e - 1, 0, 0])
    same(slope(lambda x: losses.perception_bonus(seen, x), blinded), 0)


def test_a_mask_blacks_out_whole_squares_and_leaves_the_rest():
    pixels = np.random.default_rng(0).integers(1, 256, (121, 162, 3), np.uint8)  # the edges cut their squares
    masked = _papo.blacked_out(PIL.Image.fromarray(pixels), 4, 0.6, np.random.default_rng(1))
    corners = ~masked[::4, ::4].any(-1)
    is_black = corners.repeat(4, 0).repeat(4, 1)[:121, :162]
    np.testing.assert_array_equal(masked, pixels * ~is_black[..., None])
    assert corners.mean() == pytest.approx(0.6, abs=0.04)


def test_papo_reads_the_same_replies_after_the_masked_image():
    learner, state = started(config_of("papo", {"recipe.collect.share": 1.0}))
    batch = collect(learner, state, 1)[1].data
    assert set(images.within(batch)) == set(images.in_text(WHITE + RED))

    black = np.array([learner.source.encoder.encode_prompts([{"prompt": f"{BLACK}a="}])[0]] * 2)
    expected = learner.trainer.read(state.train.policy, batch.replace(prompt_tokens=black))["logprobs"]
    blinded = batch.extras["blinded_logprobs"]
    same(blinded[batch.mask], expected[batch.mask])
    assert np.abs(blinded - batch.sampler_logprobs)[batch.mask].max() > 1e-3


def test_papo_refuses_a_model_that_cannot_see():
    config = rljax.text_config(
        "papo,smoke", source=lambda split: [{"prompt": f"{split} {n}"} for n in range(4)], rewards=[ends_in_b]
    )
    with pytest.raises(UsageError, match="PAPO needs a vision-language model"):
        collect(*started(config), 1)


@pytest.mark.parametrize(("threshold", "kept"), [(0.75, [4, None]), (0.0, [1, 0])])
def test_sophia_keeps_the_shortest_right_reasoning_of_a_good_description(threshold, kept):
    described = np.float32([[1, 0.75, 1, 1, 1, 1], [0.5] * 6])
    correct = np.array([[False, True, True, True, True, True]] * 2)
    correct[1, 0] = True
    valid = np.array([[True, True, False, True, True, True]] * 2)
    mask = np.arange(5) < np.array([[1, 2, 1, 5, 3, 3]] * 2)[..., None]
    found = advantages.filter_shortest_well_described(described, correct, mask, valid, threshold=threshold)
    assert found.tolist() == [[place == best for place in range(6)] for best in kept]


class Scripted:
    """Of each prompt's two descriptions, the first gives one right reply in three, and the second two in two."""

    def replies(self, chats, max_new_tokens, seed):
        self.asked = [message["content"] for (message,) in chats]
        return ["b", "a", "c", "aab", None, "cb"] * 2


def test_sophia_imitates_that_reasoning_after_the_image_and_the_question(monkeypatch):
    changes = {
        "recipe.collect.reasonings": 3,
        "recipe.collect.describe": "c",
        "recipe.collect.ask": "{description}|{question}",
    }
    learner, state = started(config_of("sophia", changes))
    reasoner = Scripted()
    learner.lend("reasoner", reasoner)
    sampled = []
    sample = rljax.learners.Rollout.sample

    def noting(rollout, prompts, **options):
        sampled.append((prompts, sample(rollout, prompts, **options)))
        return sampled[-1][1]

    monkeypatch.setattr(rljax.learners.Rollout, "sample", noting)
    batch = collect(learner, state, 1)[1].data

    ((prompts, descriptions),) = sampled
    encoder = learner.source.encoder
    tags = [(WHITE, RED)[task_id] for task_id in batch.extras["task_ids"]]
    assert prompts == encoder.encode_prompts([{"prompt": f"{tag}c"} for tag in tags])
    assert batch.prompt_tokens.tolist() == encoder.encode_prompts([{"prompt": f"{tag}a="} for tag in tags])
    texts = learner.policy.tokenizer.batch_decode(descriptions.rows(), skip_special_tokens=True)
    assert reasoner.asked == [f"{text}|a=" for text in texts for _ in range(3)]
    same(batch.extras["description_rewards"], [1 / 3] * 3 + [1] * 3)

    arrays = learner.trainer.prepare(state.train.policy, batch, 1, jax.random.key(0))
    trained = batch.tokens[np.asarray(arrays["mask"])].tolist()
    assert learner.policy.tokenizer.decode(trained) == "cb<|end|>" * 2
