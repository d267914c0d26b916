import pytest
import yaml

from evenstep.compose import BUILT_IN_CONF
from evenstep.config.data import FileData
from evenstep.config.fields import Implemented, Registry
from evenstep.config.optimizers import SGD, BuiltInOptimizer
from evenstep.config.schedulers import Finite, Scheduler
from evenstep.config.settings import GROUPS, kind_of
from evenstep.data import reader_of

CHOICES = [(group, name) for group, registry in GROUPS.items() for name in registry]


@pytest.mark.parametrize(("group", "name"), CHOICES)
def test_each_class_has_its_file(group, name):
    file = BUILT_IN_CONF / group / f"{name}.yaml"
    shown = f"conf/{group}/{name}.yaml"
    text = file.read_text() if file.exists() else ""
    assert text.startswith("# "), f"Write {shown}: a comment that describes it, and `name: {name}`."
    assert kind_of(group, yaml.safe_load(text)) == name, f"{shown} must say `name: {name}`."


@pytest.mark.parametrize("group", GROUPS)
def test_each_file_has_its_class(group):
    """A preset, such as parallel/3d.yaml, names the class of another file."""
    for file in (BUILT_IN_CONF / group).iterdir():
        name = kind_of(group, yaml.safe_load(file.read_text()))
        if name not in GROUPS[group]:
            pytest.fail(
                f"conf/{group}/{file.name} chooses {name}, which no class in src/evenstep/config/ "
                f'has registered. Decorate one with the group\'s `register("{name}")`.'
            )


@pytest.mark.parametrize(("group", "name"), CHOICES)
def test_each_implementation_can_be_imported(group, name):
    choice = GROUPS[group][name]
    if issubclass(choice, Implemented):
        assert callable(choice.import_implementation())
    elif issubclass(choice, FileData):
        assert callable(reader_of(name).load)
        assert callable(reader_of(name).Codec.load)


@pytest.mark.parametrize(
    ("base", "missing"),
    [
        (Scheduler, "lengths, needs_run_length, rate"),
        (Finite, "remaining"),
        (BuiltInOptimizer, "implementation, needs_whole_tensors"),
    ],
)
def test_an_incomplete_class_is_refused_with_what_it_lacks(base, missing):
    with pytest.raises(TypeError, match=f"New must define {missing}"):

        @Registry().register("new")
        class New(base):
            pass


def test_a_name_is_taken_only_once():
    with pytest.raises(TypeError, match="sgd is taken by SGD"):

        @Registry(sgd=SGD).register("sgd")
        class New(SGD):
            pass
