"""`data=text`."""

from typing import Annotated, Self

from pydantic import model_validator

from evenstep.config.fields import BadSettingError, PositiveInt, Several, Unhashed
from evenstep.config.files import TextualData


class Text(TextualData):
    tokenizer: Annotated[str | None, Unhashed] = None
    """`characters`, `bytes`, or a Hugging Face name or folder. By default a pretrained model's
    own, and otherwise `characters`."""
    context: PositiveInt = 256
    """The most tokens in a sample."""
    pack: bool | None = None
    """Join all texts and cut them into full samples. By default plain texts are packed, and
    prompts, chats and labelled texts are padded."""
    column: Annotated[str | None, Unhashed] = None
    """The column with a text or a chat. By default `text` or `messages`."""
    prompt: Annotated[str | None, Unhashed] = None
    """The column with what the model is given. By default `prompt`, if there is one."""
    completion: Annotated[str | None, Unhashed] = None
    """The column with what it learns to answer. By default `completion`."""
    target: Annotated[str | None, Unhashed] = None
    """For classification and regression, the column to predict. By default `label`."""
    categorical: Annotated[Several[str], Unhashed] = ()
    """Names the target column, to say that its numbers are classes and not quantities."""
    stream: bool = False
    """Read the files as training goes, and keep no copy of their tokens."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("prompt", "completion"):
            if getattr(self, key) and (
                other := "column" * bool(self.column) or "target" * bool(self.target)
            ):
                raise BadSettingError(key, getattr(self, key), f"data.{other} is set too. Keep one")
        if self.stream and self.split_seed:
            reason = "a stream holds out its last samples. Remove it, or set data.val_path"
            raise BadSettingError("split_seed", self.split_seed, reason)
        return self
