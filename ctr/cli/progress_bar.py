"""The progress bar that a terminal shows."""

import math

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, Task, TaskProgressColumn, TextColumn
from rich.table import Column
from rich.text import Text

# Before this many seconds, or this share of the work, an estimate of the time left is mostly noise.
_LEAST_SECONDS = 1
_LEAST_DONE = 0.02
_STEP_WIDTH = 32


class ProgressBar:
    """A `ctr._core.progress.Display` on standard error. It vanishes when the work ends."""

    def __init__(self) -> None:
        self.progress: Progress | None = None

    def show(self, step: str, done: float | None) -> None:
        if self.progress is None:
            self.progress = Progress(
                SpinnerColumn(),
                TextColumn("{task.description}", table_column=Column(width=_STEP_WIDTH, no_wrap=True)),
                BarColumn(20),
                TaskProgressColumn(),
                _TimeLeftColumn(""),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self.progress.add_task(step, total=None if done is None else 1, moved_at=0)
            self.progress.start()
        (task,) = self.progress.tasks
        moved_at = task.elapsed if done != task.completed else task.fields["moved_at"]
        self.progress.update(task.id, description=step, completed=done, moved_at=moved_at)

    def hide(self) -> None:
        if self.progress:
            self.progress.stop()
            self.progress = None


class _TimeLeftColumn(TextColumn):
    """The time left, at the pace of the whole job. rich's own column would go by the latest step alone."""

    def render(self, task: Task) -> Text:
        return Text(time_left(task.elapsed or 0, task.completed, task.fields["moved_at"]))


def time_left(elapsed: float, done: float, moved_at: float) -> str:
    """Return the time left in round words, given the seconds so far and the share that is done.

    `moved_at` is the seconds at which that share last rose. If it has stood still for most of the job, as it
    does until a first fold ends, nothing is known of the pace, and there is no estimate.
    """
    if elapsed < _LEAST_SECONDS or done < _LEAST_DONE or elapsed > 2 * moved_at:
        return ""
    seconds = elapsed * (1 - done) / done
    if seconds > 90:
        return f"about {round(seconds / 60)} min left"
    return f"about {5 * max(math.ceil(seconds / 5), 1)} s left"
