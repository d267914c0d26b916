"""`data=images`."""

from evenstep.config.files import FileData


class Images(FileData):
    pass
