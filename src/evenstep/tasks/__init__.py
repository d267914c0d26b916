"""A task turns a model's output and a target into a loss and metrics."""

from evenstep.config import tasks
from evenstep.config.fields import Section
from evenstep.protocols import SampleSpec
from evenstep.tasks.base import PairTask
from evenstep.tasks.custom import CustomTask


def build_task(settings: Section, spec: SampleSpec) -> PairTask:
    """Returns the task that the settings choose, or refuses one that does not suit the data."""
    if isinstance(settings, tasks.CustomTask):
        return CustomTask(settings)
    assert isinstance(settings, tasks.BuiltInTask)
    settings.check_data(spec)
    task: PairTask = settings.import_implementation()(*settings.arguments_for(spec))
    return task
