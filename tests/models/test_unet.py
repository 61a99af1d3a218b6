"""The U-Net and its format, against diffusers."""

import dataclasses
import json
import shutil

import diffusers
import jax
import numpy as np
import pytest
import safetensors.numpy
import torch

from rljax.diffusion import Diffusion, Flow, Sampler
from rljax.errors import UsageError
from rljax.models.denoisers.denoiser import Denoiser
from rljax.models.denoisers.networks import MLP
from rljax.models.denoisers.unet import UNet
from rljax.models.hf.diffusers_format import describe_denoiser, export_denoiser, load_denoiser

SMALL = {"sample_size": 4, "block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
CONFIGS = {
    "like_cifar": SMALL | {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "attention_head_dim": None, "downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1,
        "norm_eps": 0.1, "layers_per_block": 2, "add_attention": False, "dropout": 0.1,
    },
    "with_classes": SMALL | {
        "down_block_types": ("AttnDownBlock2D", "DownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "sample_size": (4, 6), "in_channels": 1, "out_channels": 1, "num_class_embeds": 3, "attention_head_dim": 3,
        "resnet_time_scale_shift": "scale_shift", "center_input_sample": True, "mid_block_scale_factor": 2,
        "downsample_type": "resnet", "upsample_type": "resnet", "time_embedding_dim": 12, "act_fn": "mish",
    },
    "plain": SMALL | {
        "down_block_types": ("DownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "attn_norm_num_groups": 4, "act_fn": "relu",
        "downsample_type": "resnet",  # which a block without attention does not heed
    },
}  # fmt: skip
TIMES = np.array([0, 400, 999], np.float32)
WEIGHTS = "diffusion_pytorch_model.safetensors"
run = jax.jit(Denoiser.__call__)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a pipeline for each config, whose norms and biases are random too."""
    folder = tmp_path_factory.mktemp("pipelines")
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        unet = diffusers.UNet2DModel(**config)
        for weight in unet.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder / name)
    return folder


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def their_output(folder, x, classes=None):
    unet = diffusers.UNet2DModel.from_pretrained(folder, subfolder="unet")
    classes = None if classes is None else torch.tensor(classes)
    output = unet(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(TIMES), classes).sample
    return output.detach().permute(0, 2, 3, 1).numpy()


def with_random_weights(network, process, labels=()):
    denoiser = Denoiser.abstract(network, process, (4, 4, 3), labels)
    return denoiser.holding({name: noise(*weight.shape) for name, weight in denoiser.weights.items()})


def edited(source, target, file, changes):
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(WEIGHTS))
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return str(target)


@pytest.mark.parametrize("name", CONFIGS)
def test_it_computes_what_diffusers_does(saved, name):
    denoiser = load_denoiser(str(saved / name))
    x = noise(3, *denoiser.shape)
    labels = np.array([denoiser.label_of(prompt) for prompt in "201"], np.int32)
    expected = their_output(saved / name, x, [2, 0, 1] if denoiser.labels else None)
    np.testing.assert_allclose(run(denoiser, x, TIMES, labels), expected, atol=1e-4)


def test_an_export_has_its_adapters_merged_and_its_labels_named(saved, tmp_path):
    start = load_denoiser(str(saved / "with_classes"))
    tuned = start.with_adapters(2, targets=["to_q", "to_v", "conv1"])
    tuned = tuned.holding({name: noise(*x.shape) if "lora_b" in name else x for name, x in tuned.weights.items()})
    export_denoiser(start, tmp_path)  # which the next one replaces
    export_denoiser(dataclasses.replace(tuned, labels=("cat", "dog", "émeu")), tmp_path)

    x = noise(3, *start.shape)
    labels = np.array([0, 1, 3], np.int32)
    ours = run(tuned.merged(), x, TIMES, labels)
    assert np.abs(ours - run(start, x, TIMES, labels)).max() > 0.01
    np.testing.assert_allclose(their_output(tmp_path, x, [3, 0, 2]), ours, atol=1e-4)

    diffusers.DDPMPipeline.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    again = load_denoiser(str(tmp_path / "again"))
    assert (again.labels, again.network, again.shape) == (("cat", "dog", "émeu"), start.network, (4, 6, 1))
    jax.tree.map(np.testing.assert_array_equal, again.weights, tuned.merged().weights)


def test_the_first_releases_layout_and_names_load(saved, tmp_path):
    source = saved / "plain"
    for file in ("model_index.json", "unet/config.json", "scheduler/scheduler_config.json"):
        shutil.copy(source / file, tmp_path)
    assert describe_denoiser(str(tmp_path)).process == Diffusion(clip=1.0)
    with pytest.raises(UsageError, match=f"has no {WEIGHTS}"):
        load_denoiser(str(tmp_path))

    tensors = safetensors.numpy.load_file(source / "unet" / WEIGHTS)
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, tmp_path / WEIGHTS)
    expected = load_denoiser(str(source)).weights
    jax.tree.map(np.testing.assert_array_equal, load_denoiser(str(tmp_path)).weights, expected)

    safetensors.numpy.save_file(tensors | {"extra.weight": noise(2)}, tmp_path / WEIGHTS)
    with pytest.raises(UsageError, match=r"extra\.weight"):
        load_denoiser(str(tmp_path))


@pytest.mark.parametrize(
    ("process", "eta"),
    [
        (Diffusion(clip=1.0), 1.0),
        (Diffusion(100, "scaled_linear", 1e-3, 0.1), 0.0),
        (Diffusion(50, "cosine", clip=2, velocity=True), 0.5),
    ],
)
def test_the_exported_scheduler_steps_as_the_sampler_does(tmp_path, process, eta):
    export_denoiser(with_random_weights(UNet((8,)), process), tmp_path)
    assert describe_denoiser(str(tmp_path)).process == process
    scheduler = diffusers.DDIMScheduler.from_pretrained(tmp_path, subfolder="scheduler")
    scheduler.set_timesteps(5)
    sampler = Sampler(5, eta=eta)
    x, output, added = noise(3, 1, 6)
    for index, timestep in enumerate(scheduler.timesteps):
        time, next_time = sampler.times[index : index + 2, None]
        assert process.network_time(time) == int(timestep)
        ours = sampler.transition(lambda *_: output, process, x, time, next_time).draw(added)
        theirs = scheduler.step(
            torch.tensor(output), timestep, torch.tensor(x), eta, variance_noise=torch.tensor(added)
        )
        x = theirs.prev_sample.numpy()
        np.testing.assert_allclose(ours, x, rtol=1e-4, atol=1e-4)


def test_a_flow_exports_with_eulers_scheduler(tmp_path):
    export_denoiser(with_random_weights(UNet((8,)), Flow()), tmp_path)
    assert describe_denoiser(str(tmp_path)).process == Flow()
    pipeline = diffusers.DDPMPipeline.from_pretrained(tmp_path)
    assert np.isfinite(pipeline(num_inference_steps=2, output_type="np").images).all()
    sampler = Sampler(4, noise=0.0)
    pipeline.scheduler.set_timesteps(sigmas=sampler.times[:-1])
    x, output = noise(2, 1, 6)
    for index, timestep in enumerate(pipeline.scheduler.timesteps):
        time, next_time = sampler.times[index : index + 2, None]
        assert Flow().network_time(time) == float(timestep)
        ours = sampler.transition(lambda *_: output, Flow(), x, time, next_time).mean
        x = pipeline.scheduler.step(torch.tensor(output), timestep, torch.tensor(x)).prev_sample.numpy()
        np.testing.assert_allclose(ours, x, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("unet/config.json", "time_embedding_type", "fourier"),
        ("unet/config.json", "class_embed_type", "timestep"),
        ("unet/config.json", "down_block_types", ["SkipDownBlock2D", "DownBlock2D"]),
        ("unet/config.json", "resnet_time_scale_shift", "spatial"),
        ("unet/config.json", "mid_block_type", None),
        ("unet/config.json", "norm_num_groups", 3),
        ("unet/config.json", "out_channels", 6),
        ("unet/config.json", "sample_size", None),
        ("unet/config.json", "a_later_setting", 1),
        ("scheduler/scheduler_config.json", "prediction_type", "sample"),
        ("scheduler/scheduler_config.json", "trained_betas", [0.1, 0.2]),
        ("scheduler/scheduler_config.json", "thresholding", True),
        ("scheduler/scheduler_config.json", "rescale_betas_zero_snr", True),
        ("scheduler/scheduler_config.json", "variance_type", "learned_range"),
        ("scheduler/scheduler_config.json", "beta_schedule", "sigmoid"),
        ("model_index.json", "text_encoder", ["transformers", "CLIPTextModel"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, file, key, value):
    with pytest.raises(UsageError) as error:
        describe_denoiser(edited(saved / "plain", tmp_path, file, {key: value}))
    assert key in str(error.value).replace(str(tmp_path), "")


def test_other_models_are_neither_loaded_nor_exported_nor_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UsageError, match=r"model of transformers \(llama\)"):
        describe_denoiser(str(tmp_path))
    with pytest.raises(UsageError, match="another kind of model"):
        export_denoiser(with_random_weights(UNet((8,)), Flow()), tmp_path)
    with pytest.raises(UsageError, match="this network is MLP"):
        export_denoiser(with_random_weights(MLP(4, 1), Flow()), tmp_path / "new")


def test_a_picture_that_cannot_be_halved_is_refused():
    with pytest.raises(UsageError, match="multiples of 4, not 10x8"):
        Denoiser.abstract(UNet(), Flow(), (8, 10, 3))
