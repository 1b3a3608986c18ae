"""The plug-ins that `Cluster` installs on Dask's scheduler and workers."""

from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin

from ctr.cluster.piles import FOLDERS


class Unpin(SchedulerPlugin):
    """Drops a task's preferred workers when it has none left to run on.

    Otherwise Dask would keep offering the task only to the dead worker that it preferred.
    """

    name = "ctr-unpin"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "no-worker" and self.scheduler.tasks[key].loose_restrictions:
            self.scheduler.set_restrictions({key: None})


class LocalDirectory(WorkerPlugin):
    """Records each worker's local directory in `FOLDERS`.

    A spill that arrives from another worker is unpickled outside any task, where it cannot ask Dask for it.
    """

    name = "ctr-local-directory"
    idempotent = True

    def setup(self, worker: Any) -> None:
        FOLDERS[worker.id] = worker.local_directory

    def teardown(self, worker: Any) -> None:
        FOLDERS.pop(worker.id, None)
