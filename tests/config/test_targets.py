import pytest

from tests.support import toys

CODE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, width, activation=None, make_head=torch.nn.Linear):
        super().__init__()
        layers = torch.nn.Linear(64, width), activation or torch.nn.Identity(), make_head(width, 10)
        self.layers = torch.nn.Sequential(*layers)
        print(self)

    def forward(self, x):
        return self.layers(x)

def nothing():
    return 3
"""
MINE = "+experiment=digits train.duration=2 model=custom"


def test_a_module_in_the_working_folder_gets_its_arguments_and_nested_targets(lab):
    lab.write("mine.py", CODE)
    nested = (
        "+model.activation._target_=torch.nn.LeakyReLU +model.activation.negative_slope=0.3 "
        "+model.make_head={_target_:torch.nn.Linear,_partial_:true,bias:false}"
    )
    run = lab.train(MINE, "model._target_=mine.Net +model.width=5", nested)
    assert "LeakyReLU(negative_slope=0.3)" in lab.last.out
    assert {name: tuple(tensor.shape) for name, tensor in run.weights.items()} == {
        "layers.0.weight": (5, 64),
        "layers.0.bias": (5,),
        "layers.2.weight": (10, 5),
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "model._target_ is missing"),
        ("model._target_=Net", "dotted path"),
        ("model._target_=yours.Net", "no module yours"),
        ("model._target_=mine.Nett", "Did you mean mine.Net?"),
        ("model._target_=mine.Net", "model.width is missing"),
        ("model._target_=mine.Net +model.widht=3", "Did you mean width?"),
        ("model._target_=mine.nothing", "torch.nn.Module"),
    ],
)
def test_a_wrong_target_is_explained(lab, arguments, expected):
    lab.write("mine.py", CODE)
    assert expected in lab.refused("run", MINE, arguments)


def test_an_error_inside_the_users_module_keeps_its_traceback(lab):
    lab.write("mine.py", "import no_such_library")
    command = lab.evenstep("run", toys.IDS, "data._target_=mine.load", code=1)
    assert 'mine.py", line 1' in command.err
    assert "no_such_library" in command.err
