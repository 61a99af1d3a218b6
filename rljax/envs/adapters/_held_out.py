"""Splitting the tasks of an environment that comes without a test set."""

from rljax.data.json_rows import Row


def every_tenth_held_out(tasks: list[Row], split: str) -> list[Row]:
    """Returns every tenth task for the split "test", and the others for any other. A lone task is in both."""
    if split == "test":
        return tasks[::10]
    return [task for i, task in enumerate(tasks) if i % 10] or tasks
