"""Training under a plan of the test's choosing, so that a small log can take any regime."""

from dataclasses import replace

from ctr.training.backend import LocalBackend
from ctr.training.data.loading import Log
from ctr.training.fit import fit
from ctr.training.job import Job
from ctr.training.plan import make_plan
from ctr.training.train import load_checked, train_log


def job_of(settings, group=None, **thresholds):
    job = Job.of(settings, "click", group)
    return replace(job, thresholds=replace(job.thresholds, **thresholds))


def train_under(data, settings, backend=None, **thresholds):
    """`ctr.train` with other thresholds."""
    job = job_of(settings, **thresholds)
    return train_log(Log.open(data, job.settings), job, backend or LocalBackend(1))


def train_with_plan(data, job, backend, valid=None, **changes):
    """Train by the usual plan with these changes."""
    log = Log.open(data, job.settings)
    loaded = load_checked(log, job, backend, log.validation_log(valid, job.settings))
    return fit(loaded, job, replace(make_plan(loaded.facts(job), job), **changes), backend)
