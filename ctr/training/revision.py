"""Revises an inferred schema by what only the loaded log can show."""

from dataclasses import replace

from ctr.training.data.loading import Loaded, Log
from ctr.training.data.requests import without_request_ids
from ctr.training.job import Job
from ctr.training.tuning.readings import with_amounts_as_numbers


def revised(log: Log, loaded: Loaded, job: Job) -> Log | None:
    """Return the log with a better schema, by which it must be read again; or None. A long pipe cannot be."""
    if log.is_schema_final or log.source.has_pipe:
        return None
    schema = without_request_ids(log.schema, loaded.data.sample, job.settings)
    schema = with_amounts_as_numbers(schema, loaded, job)
    return None if schema == log.schema else replace(log, schema=schema, is_schema_final=True)
