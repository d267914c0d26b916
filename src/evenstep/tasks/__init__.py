"""A task says what a step computes, and how a model is scored."""

from evenstep.config import tasks
from evenstep.config.fields import Section
from evenstep.protocols import SampleSpec
from evenstep.tasks.base import Task
from evenstep.tasks.custom import build_custom


def build_task(settings: Section, spec: SampleSpec) -> Task:
    """Returns the task that the settings choose, or refuses one that does not suit the data."""
    if isinstance(settings, tasks.CustomTask):
        return build_custom(settings, spec)
    assert isinstance(settings, tasks.BuiltInTask)
    settings.check_data(spec)
    task: Task = settings.import_implementation()(settings, spec)
    return task
