"""What we add to Dask's scheduler and workers."""

from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin

from ctr.cluster.piles import FOLDERS


class Unpin(SchedulerPlugin):
    """Frees a task that finds no worker. Dask would offer it only to the dead one that it preferred."""

    name, idempotent = "ctr-unpin", True

    async def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "no-worker" and self.scheduler.tasks[key].loose_restrictions:
            self.scheduler.set_restrictions({key: None})


class LocalDirectory(WorkerPlugin):
    """Tells spills the worker's folder, which those that arrive between tasks could not ask for."""

    name, idempotent = "ctr-local-directory", True

    def setup(self, worker: Any) -> None:
        FOLDERS[worker.id] = worker.local_directory

    def teardown(self, worker: Any) -> None:
        FOLDERS.pop(worker.id, None)
