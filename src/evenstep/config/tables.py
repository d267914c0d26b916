"""`data=table`."""

from evenstep.config.fields import Several
from evenstep.config.files import FileData


class Table(FileData):
    target: Several[str]
    """The column to predict. For regression, there may be several."""
