"""`data=table`: a row for each sample, with columns of numbers and of categories.

Files become a `RawTable` (reading.py), its cells become `Rows` of numbers and labels (parsing.py,
schema.py), and the `Codec` that is fitted on the training rows makes tensors of them.
"""

from evenstep.data.table.codec import Codec
from evenstep.data.table.loading import load

__all__ = ["Codec", "load"]
