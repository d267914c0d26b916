"""`data=table`."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import model_validator

from evenstep.config.fields import BadSettingError, Several, Unhashed
from evenstep.config.files import ReadOptions, TextualData

DecimalMark = Literal["point", "comma"]
Missing = Literal["fill", "drop", "error"]
Scaling = Literal["standard", "minmax", "none"]


class Table(TextualData):
    target: Several[str]
    """The column to predict. For regression, there may be several."""
    inputs: Several[str] = ()
    """The columns that the model sees, in this order. By default all but the target, though one
    that looks like an id must be listed here or in `ignore`."""
    ignore: Several[str] = ()
    """Columns to leave out, in place of listing `inputs`."""
    categorical: Several[str] = ()
    """Columns that hold categories whatever they look like, such as postal codes, or a target
    whose classes look like quantities. Columns of words need no mention."""
    missing: Missing = "fill"
    """`fill` gives a missing number the training median, and makes a missing category one of its
    own. `drop` leaves the row out, also for a missing target."""
    scaling: Scaling = "standard"
    """Of numeric inputs, by the training rows: to mean 0 and deviation 1, or to between 0 and 1."""
    scale_targets: bool = True
    """Standardise the targets of a regression. Predictions are scaled back."""
    decimal: Annotated[DecimalMark | None, Unhashed] = None
    """The decimal mark, for a file that leaves open what 1,234 or 1.234 means."""
    sheet: Annotated[str | None, Unhashed] = None
    """The sheet to read, where several in a workbook have the target column."""

    def read_options(self, split: str) -> ReadOptions:
        return replace(super().read_options(split), sheet=self.sheet)

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if not self.target:
            raise BadSettingError("target", self.target, "name the column to predict")
        if self.inputs and self.ignore:
            reason = "data.inputs already says which columns are read. Keep one of the two"
            raise BadSettingError("ignore", self.ignore, reason)
        return self
