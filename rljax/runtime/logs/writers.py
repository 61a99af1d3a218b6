"""The dashboards that follow a run. Each time that the run starts or resumes, a writer gets all the steps so far."""

import importlib.util
import os
import tempfile
import time
import uuid
from typing import Any, Protocol

from etils import epath

from rljax.errors import UsageError, require
from rljax.runtime.workdir import storage
from rljax.types import Metrics


class Writer(Protocol):
    """A dashboard."""

    def write(self, step: int, metrics: Metrics) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes TensorBoard's events directly. A SummaryWriter's thread dies on a full disk, and then hangs the run."""

    def __init__(self, folder: epath.Path):
        from tensorboardX.event_file_writer import EventsWriter  # it imports torch, if that is installed

        folder.mkdir(exist_ok=True)
        for events in folder.glob("events.*"):
            events.unlink()
        self.events = EventsWriter(os.fspath(folder / "events"))

    def write(self, step: int, metrics: Metrics) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.event_pb2 import Event

        for name, value in metrics.items():
            tag = name.replace("@", "_")  # tensorboardX would do so itself, and log that at every step
            self.events.write_event(Event(summary=summary.scalar(tag, value), step=step, wall_time=time.time()))
        self.events.flush()

    def close(self) -> None:
        self.events.close()


class WeightsAndBiases:
    """Logs to one W&B run for each workdir, which keeps that run's id. No step is sent twice."""

    def __init__(self, project: str, workdir: epath.Path, config: dict[str, Any], resuming: bool):
        import wandb

        file = workdir / "wandb_id"
        if not (resuming and file.exists()):
            storage.write_whole(file, uuid.uuid4().hex.encode())
        entity, _, project = project.rpartition("/")
        folder = os.environ.get("WANDB_DIR") or (tempfile.gettempdir() if storage.is_remote(workdir) else workdir)
        # The console would be every redraw of the progress bar. A run that the user has open is left alone.
        settings = wandb.Settings(console="off", quiet=True, reinit="create_new")
        try:
            self.run = wandb.init(
                entity=entity or None,
                project=project,
                name=workdir.name,
                dir=os.fspath(folder),
                id=file.read_text(),
                resume="allow",
                settings=settings,
            )
        except wandb.Error as error:
            raise UsageError(
                f"Weights & Biases did not start: {' '.join(str(error).split())[:300]} "
                "Run `wandb login`, set WANDB_MODE=offline, or clear log.wandb."
            ) from error
        self.run.config.update(config, allow_val_change=True)
        self.first_new_step = self.run.step

    def write(self, step: int, metrics: Metrics) -> None:
        if step >= self.first_new_step:
            self.run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        self.run.finish()


def check(project: str) -> None:
    """Refuses a W&B project if the package is not installed."""
    if project:
        installed = importlib.util.find_spec("wandb")
        require(installed, "log.wandb needs the package wandb. Install rljax with the extra `wandb`.")
