"""Loading and exporting a U-Net in diffusers' format: a `UNet2DModel` and the config of its scheduler."""

import os
import pathlib
import tempfile
from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy

from rljax.diffusion import Diffusion, Flow, Process
from rljax.errors import UsageError, require
from rljax.models.denoisers.denoiser import Denoiser
from rljax.models.denoisers.unet import UNet
from rljax.models.families import JsonObject
from rljax.models.hf import _tensors, model_files

_INDEX = "model_index.json"
_CONFIG = "config.json"
_SCHEDULER = "scheduler_config.json"
_WEIGHTS = "diffusion_pytorch_model.safetensors"
_SMALL_FILES = (_INDEX, _CONFIG, _SCHEDULER, f"unet/{_CONFIG}", f"scheduler/{_SCHEDULER}")
_LABELS = "_rljax_labels"  # diffusers keeps a key that begins with an underscore, and does not warn of it
_VERSION = "0.30.0"  # of diffusers, which reads a config by the version that it states

# The settings that are fields of `UNet`, with diffusers' defaults.
_DEFAULTS: JsonObject = {
    "block_out_channels": (224, 448, 672, 896),
    "layers_per_block": 2,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    "add_attention": True,
    "attention_head_dim": 8,
    "norm_num_groups": 32,
    "attn_norm_num_groups": None,
    "norm_eps": 1e-5,
    "act_fn": "silu",
    "resnet_time_scale_shift": "default",
    "time_embedding_dim": None,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "center_input_sample": False,
    "downsample_padding": 1,
    "downsample_type": "conv",
    "upsample_type": "conv",
    "mid_block_scale_factor": 1,
}
_NONE_AS_ZERO = ("attention_head_dim", "attn_norm_num_groups", "time_embedding_dim")
_FIXED = {"time_embedding_type": "positional", "mid_block_type": "UNetMidBlock2D", "class_embed_type": None}
_READ_APART = ("sample_size", "in_channels", "out_channels", "num_class_embeds")
_WITHOUT_EFFECT = ("dropout", "num_train_timesteps")  # on the outputs. The second sizes a learned embedding of time.

_FLOW_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
_FIXED_FOR_FLOW = {"num_train_timesteps": 1000, "invert_sigmas": False}
_CLIPS_BY_DEFAULT = {"DDPMScheduler": True, "DDIMScheduler": True, "PNDMScheduler": False}
_FIXED_FOR_DIFFUSION = {
    "predict_epsilon": True,  # the first releases had this for `prediction_type`
    "trained_betas": None,
    "thresholding": False,
    "rescale_betas_zero_snr": False,
}
_SCHEDULES = {"linear": "linear", "scaled_linear": "scaled_linear", "squaredcos_cap_v2": "cosine"}
_OLD_LAYERS = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def is_diffusers_model(name: str) -> bool:
    """Whether a folder or a name on the Hub holds a pipeline of diffusers, or a model's part of one."""
    folder = model_files._fetch(name, _SMALL_FILES)
    return (folder / _INDEX).exists() or "_diffusers_version" in model_files.read_json(folder / _CONFIG)


def describe_denoiser(name: str) -> Denoiser:
    """Reads the configs of a diffusers model, and returns it with shapes in place of weights, which are not fetched.

    The scheduler gives the process. Its choice of steps and of their noise is not read, since that is the sampler's.

    Args:
      name: a folder or a name on the Hub, with unet/ and scheduler/, or with their files side by side.
    """
    folder = model_files._fetch(name, _SMALL_FILES)
    config = model_files.read_json(_part(folder, "unet", _CONFIG))
    _check_kind(name, model_files.read_json(folder / _INDEX), config)
    scheduler = model_files.read_json(_part(folder, "scheduler", _SCHEDULER))
    require(scheduler, f"{name} has no {_SCHEDULER}, so its noise is unknown. Name the folder of the whole pipeline.")
    try:
        process = _process(scheduler)
        labels = _labels(config)
        return Denoiser.abstract(_network(config, len(labels)), process, _shape(config), labels)
    except UsageError as error:
        raise UsageError(f"{name} cannot be loaded. {error}") from error


def load_denoiser(name: str) -> Denoiser:
    """Loads a diffusers model, with its weights in float32. `name` is as for `describe_denoiser`.

    A model's classes become the labels "0", "1" and so on, unless rljax exported it with their names. Such a model has
    no class for "no label", so one is added that embeds to zeros. Guidance means little until that has been trained.
    """
    denoiser = describe_denoiser(name)
    folder = model_files._fetch(name, _SMALL_FILES)
    config = _part(folder, "unet", _CONFIG)
    file = config.with_name(_WEIGHTS).relative_to(folder).as_posix()
    path = model_files._fetch(name, [file]) / file
    require(
        path.exists(),
        f"{name} has no {file}, and only that file of weights is read. To write it, load the pipeline in diffusers "
        "and call its save_pretrained.",
    )
    tensors = {_modern(key): tensor for key, tensor in _tensors.in_file(path).items()}
    lacks_none = _LABELS not in model_files.read_json(config)
    weights = {}
    for ours, expected in denoiser.weights.items():
        theirs = _their_name(ours)
        require(theirs in tensors, f"{path} lacks {theirs}, which its config calls for.")
        weight = tensors.pop(theirs)[()].astype(np.float32)
        if ours.endswith("/kernel"):
            weight = np.transpose(weight, (*range(2, weight.ndim), 1, 0))
        if ours.endswith("/embedding") and lacks_none:
            weight = np.pad(weight, ((0, 1), (0, 0)))
        require(weight.shape == expected.shape, f"In {path}, the shape of {theirs} does not fit the config.")
        weights[ours] = np.ascontiguousarray(weight)
    require(not tensors, f"{path} has {min(tensors, default='')}, for which its config has no place.")
    return denoiser.holding(weights)


def export_denoiser(denoiser: Denoiser, folder: str | os.PathLike[str]) -> None:
    """Writes a U-Net, with any adapters merged, as a pipeline of diffusers. It replaces an earlier one in `folder`.

    A diffusion gets a `DDIMScheduler`, which steps as `Sampler` does if the steps divide the levels. A flow gets a
    `FlowMatchEulerDiscreteScheduler`. Of N labels, the first is class 0, and class N stands for no label.
    """
    network = denoiser.network
    if type(network) is not UNet:
        kind = denoiser.definition.kind.__name__
        raise UsageError(f"Only rljax's UNet can be exported in diffusers' format, and this network is {kind}.")
    folder = pathlib.Path(folder).expanduser()
    _check_replaceable(folder)
    scheduler = _scheduler_config(denoiser.process)
    index = {
        "_class_name": "DDIMPipeline" if isinstance(denoiser.process, Diffusion) else "DDPMPipeline",
        "unet": ["diffusers", "UNet2DModel"],
        "scheduler": ["diffusers", scheduler["_class_name"]],
    }
    configs = {f"unet/{_CONFIG}": _unet_config(network, denoiser), f"scheduler/{_SCHEDULER}": scheduler, _INDEX: index}
    tensors = {}
    for name, weight in denoiser.merged().weights.items():
        array = np.asarray(weight, np.float32)
        if name.endswith("/kernel"):
            array = np.transpose(array, (-1, -2, *range(array.ndim - 2)))
        tensors[_their_name(name)] = np.ascontiguousarray(array)

    for part in ("unet", "scheduler"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    # The earlier files stay until all the new ones are complete.
    with tempfile.TemporaryDirectory(prefix="unfinished-export-", dir=folder) as temporary:
        written = {file: pathlib.Path(temporary, os.path.basename(file)) for file in (f"unet/{_WEIGHTS}", *configs)}
        written[f"unet/{_WEIGHTS}"].write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        for file, config in configs.items():
            model_files.write_json(written[file], config | {"_diffusers_version": _VERSION})
        for file, path in written.items():
            path.replace(folder / file)


# Reading the configs


def _part(folder: pathlib.Path, subfolder: str, file: str) -> pathlib.Path:
    """A file of a pipeline's part. The first releases of diffusers wrote no subfolders."""
    nested = folder / subfolder / file
    return nested if nested.exists() else folder / file


def _other_parts(index: JsonObject) -> list[str]:
    """What a pipeline has besides a U-Net and a scheduler."""
    parts = [part for part, entry in index.items() if isinstance(entry, list) and any(entry)]
    return sorted(set(parts) - {"unet", "scheduler"})


def _check_kind(name: str, index: JsonObject, config: JsonObject) -> None:
    wanted = "Only diffusers' UNet2DModel on pixels can be loaded as a denoiser, such as google/ddpm-cifar10-32."
    others = ", ".join(_other_parts(index))
    require(not others, f"{name} is a {index.get('_class_name', 'pipeline')}, with {others}. {wanted}")
    require(config, f"{name} has no unet/{_CONFIG} and no {_CONFIG}. {wanted}")
    require("model_type" not in config, f"{name} is a model of transformers ({config.get('model_type')}). {wanted}")
    kind = config.get("_class_name")
    require(kind, f"The {_CONFIG} of {name} is not one that diffusers wrote. {wanted}")
    require(kind == "UNet2DModel", f"{name} is a {kind}. {wanted}")


def _check_fixed(config: JsonObject, fixed: Mapping[str, object], owner: str) -> None:
    for key, supported in fixed.items():
        value = config.get(key, supported)
        require(value == supported, f"Its {owner} has {key}={value!r:.60}, and only {supported!r} is implemented.")


def _network(config: JsonObject, labels: int) -> UNet:
    _check_fixed(config, _FIXED, "U-Net")
    known = {*_DEFAULTS, *_FIXED, *_READ_APART, *_WITHOUT_EFFECT}
    strange = [key for key in config if key not in known and not key.startswith("_")]
    require(not strange, f"Its U-Net has settings that are not implemented: {', '.join(strange)}.")
    fields = {}
    for key, default in _DEFAULTS.items():
        value = config.get(key, default)
        require(value is not None or key in _NONE_AS_ZERO, f"Its U-Net has {key}=None, which is not implemented.")
        if value is None:
            value = 0
        fields[key] = tuple(value) if isinstance(value, list) else value
    return UNet(labels=labels, **fields)


def _shape(config: JsonObject) -> tuple[int, ...]:
    size = config.get("sample_size") or 0
    require(size, f"Its U-Net has no sample_size. Write the side of its pictures there, in its {_CONFIG}.")
    channels = config.get("in_channels", 3)
    outputs = config.get("out_channels", 3)
    require(
        outputs == channels,
        f"Its U-Net has in_channels={channels} and out_channels={outputs}. A learned variance, or an image as a "
        "condition, is not implemented.",
    )
    return (size, size, channels) if isinstance(size, int) else (*size, channels)


def _labels(config: JsonObject) -> Sequence[str]:
    classes = config.get("num_class_embeds") or 0
    if _LABELS not in config:
        return [str(number) for number in range(classes)]
    names = config[_LABELS]
    require(len(names) + 1 == classes, f"Its {_LABELS} must name all of its {classes} classes but the last.")
    return names


def _process(config: JsonObject) -> Process:
    kind = config.get("_class_name")
    if kind == _FLOW_SCHEDULER:
        _check_fixed(config, _FIXED_FOR_FLOW, "scheduler")
        return Flow()
    known = ", ".join([*_CLIPS_BY_DEFAULT, _FLOW_SCHEDULER])
    require(kind in _CLIPS_BY_DEFAULT, f"Its scheduler is {kind}, and only these are read: {known}.")
    _check_fixed(config, _FIXED_FOR_DIFFUSION, "scheduler")
    variance = str(config.get("variance_type"))
    require(not variance.startswith("learned"), f"Its scheduler's variance_type, {variance!r}, is not implemented.")
    schedule = config.get("beta_schedule", "linear")
    require(schedule in _SCHEDULES, f"Its scheduler's beta_schedule, {schedule!r}, is not implemented.")
    prediction = config.get("prediction_type", "epsilon")
    require(
        prediction in ("epsilon", "v_prediction"),
        f"Its scheduler's prediction_type, {prediction!r}, is not implemented.",
    )
    clips = config.get("clip_sample", _CLIPS_BY_DEFAULT[str(kind)])
    return Diffusion(
        levels=config.get("num_train_timesteps", 1000),
        schedule=_SCHEDULES[schedule],
        beta_start=config.get("beta_start", 1e-4),
        beta_end=config.get("beta_end", 0.02),
        clip=float(config.get("clip_sample_range", 1)) if clips else 0.0,
        velocity=prediction == "v_prediction",
    )


# Writing the configs


def _check_replaceable(folder: pathlib.Path) -> None:
    require(not folder.is_file(), f"{folder} is a file, where a folder is needed.")
    is_taken = (folder / _CONFIG).exists() or _other_parts(model_files.read_json(folder / _INDEX))
    require(not is_taken, f"{folder} holds another kind of model, or a run. Name another folder.")


def _unet_config(network: UNet, denoiser: Denoiser) -> JsonObject:
    height, width, channels = denoiser.shape
    config = {
        "_class_name": "UNet2DModel",
        "sample_size": height if height == width else [height, width],
        "in_channels": channels,
        "out_channels": channels,
        **{key: getattr(network, key) for key in _DEFAULTS},
        **{key: getattr(network, key) or None for key in _NONE_AS_ZERO},
        "down_block_types": network.down_blocks,
        "up_block_types": network.up_blocks,
    }
    if network.labels:
        names = [*denoiser.labels, *map(str, range(len(denoiser.labels), network.labels))]
        config["num_class_embeds"] = network.labels + 1
        config[_LABELS] = names[: network.labels]
    return config


def _scheduler_config(process: Process) -> JsonObject:
    if isinstance(process, Flow):
        return {"_class_name": _FLOW_SCHEDULER, "shift": 1.0, **_FIXED_FOR_FLOW}
    return {
        "_class_name": "DDIMScheduler",
        "num_train_timesteps": process.levels,
        "beta_schedule": next(theirs for theirs, ours in _SCHEDULES.items() if ours == process.schedule),
        "beta_start": process.beta_start,
        "beta_end": process.beta_end,
        "clip_sample": bool(process.clip),
        "clip_sample_range": process.clip or 1.0,
        "prediction_type": "v_prediction" if process.velocity else "epsilon",
        "set_alpha_to_one": True,
        "timestep_spacing": "trailing",
    }


# The names of weights


def _their_name(name: str) -> str:
    """Turns "params/mid_block/resnets.0/conv1/kernel" into "mid_block.resnets.0.conv1.weight"."""
    _, *layers, last = name.split("/")
    return ".".join([*layers, "bias" if last == "bias" else "weight"])


def _modern(name: str) -> str:
    """A tensor's name as diffusers writes it today."""
    return ".".join(_OLD_LAYERS.get(part, part) for part in name.split("."))
