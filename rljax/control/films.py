"""Films of a control agent's episodes, and saving one as a GIF or an MP4."""

import dataclasses
import math
import os
import pathlib

import numpy as np

from rljax.errors import require

SUFFIXES = (".gif", ".mp4")
LONGEST = 1000  # frames of a film, which are all held in memory

_GIF_TICK = 10  # milliseconds. A GIF shows each frame for a whole number of these.
_GIF_FASTEST = 50  # frames a second. Browsers play a faster GIF at a tenth of a second for each frame.


@dataclasses.dataclass(frozen=True)
class Film:
    """Pictures of one episode.

    Attributes:
      frames: RGB pictures [H, W, 3] of uint8. Frame `i` shows what the agent acted on at the time step `i * stride`.
      stride: the time steps from one frame to the next. It is 1 unless the episode had too many to keep.
      frame_rate: the frames a second at which the episode plays at the environment's own speed.
      reward: the episode's return.
      length: the episode's time steps.
      step: the step of the checkpoint that played it, where that is known.
    """

    frames: list[np.ndarray]
    stride: int
    frame_rate: float
    reward: float
    length: int
    step: int | None = None


def check_name(path: str | os.PathLike[str]) -> None:
    """Refuses a file name whose ending is not that of a film."""
    require(_suffix(path) in SUFFIXES, f"The name of a film must end in {' or '.join(SUFFIXES)}, and {path} does not.")


def save(film: Film, path: str | os.PathLike[str]) -> None:
    """Writes a GIF or an MP4, by the ending of `path`."""
    check_name(path)
    file = pathlib.Path(path).expanduser().absolute()
    if _suffix(path) == ".gif":
        _save_gif(film, file)
    else:
        _save_mp4(film, file)


def _suffix(path: str | os.PathLike[str]) -> str:
    return pathlib.Path(path).suffix.lower()


def _save_gif(film: Film, file: pathlib.Path) -> None:
    import imageio.v3 as imageio

    every = math.ceil(film.frame_rate / _GIF_FASTEST)
    frames = film.frames[::every]
    # Rounding each frame's start, rather than its duration, keeps the speed of the whole.
    starts = np.arange(len(frames) + 1) * every * 1000 / film.frame_rate
    durations = (np.diff(np.round(starts / _GIF_TICK)) * _GIF_TICK).astype(int).tolist()
    duration = durations if len(frames) > 1 else durations[0]
    imageio.imwrite(file, frames, plugin="pillow", extension=".gif", is_batch=True, duration=duration, loop=0)


def _save_mp4(film: Film, file: pathlib.Path) -> None:
    import imageio.v2 as imageio

    # Otherwise ffmpeg is started by forking Python, which JAX warns may deadlock.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    height, width, _ = film.frames[0].shape
    to_even_sides = ((0, height % 2), (0, width % 2), (0, 0))  # as H.264 needs them
    with imageio.get_writer(file, format="FFMPEG", fps=film.frame_rate, macro_block_size=1) as writer:  # type: ignore[arg-type]
        for frame in film.frames:
            writer.append_data(np.pad(frame, to_even_sides, mode="edge"))  # type: ignore[attr-defined]
