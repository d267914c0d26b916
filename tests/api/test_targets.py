"""What makes a cell's code another run, and what is refused, without starting one."""

import importlib
import pickle
import random
import sys
from types import ModuleType

import pytest

import evenstep
from evenstep.api.targets import Targets
from evenstep.errors import UsageError

IMPORTS = """
import abc, collections, dataclasses, enum, functools, re, threading, numpy, pandas, torch
from functools import partial
from torch import nn
"""


@pytest.fixture
def cell(monkeypatch):
    """Runs code in a new `__main__`, and returns the names there."""

    def execute(code):
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        for part in (IMPORTS, code):
            exec(part, vars(main))
        return vars(main)

    return execute


def sent(names, file):
    targets = Targets([], {"model": names["model"]})
    return targets.settings, targets.write(file).digests


USED = "\ndef model(): return used"
EDITS = {
    "keyword": ("def model(): return nn.Linear(1, 2, ?=False)", "bias", "dtype"),
    "default": ("def model(width=?): pass", "1", "2"),
    "handler": (
        "def model():\n try:\n  a()\n  ?\n except OSError: pass",
        "b()",
        "pass\n except KeyError: pass",
    ),
    "lambda": ("model = [lambda: 1, lambda: 2][?]", "0", "1"),
    "closure": ("model = (lambda n: lambda: n)(?)", "1", "2"),
    "partial": ("model = partial(nn.Linear, torch.ones(?))", "1", "2"),
    "base class": ("class Base(nn.Module):\n n = ?\nclass model(Base): pass", "1", "2"),
    "method": ("class A:\n def f(self): return self.n\na = A(); a.n = ?; model = a.f", "1", "2"),
    "decorated": ("@torch.no_grad()\ndef model(): return ?", "1", "2"),
    "cached": ("@functools.cache\ndef used(n): return n and used(n - ?)" + USED, "1", "2"),
    "property": ("class model:\n @functools.cached_property\n def n(self): return ?", "1", "2"),
    "abstract": ("class model(abc.ABC):\n @classmethod\n def f(cls): return ?", "1", "2"),
    "autograd": (
        "class used(torch.autograd.Function):\n @staticmethod\n def backward(_, g): return ?"
        + USED,
        "g",
        "-g",
    ),
    "dataclass": ("@dataclasses.dataclass\nclass A:\n n: int = 1\nused = A(?)" + USED, "1", "2"),
    "enum": ("class A(enum.Enum):\n x = 1\n y = 2\nused = A.?" + USED, "x", "y"),
    "named tuple": ("used = collections.namedtuple('A', 'n')(?)" + USED, "1", "2"),
    "private": ("class A: pass\nused = A(); used._n = ?" + USED, "1", "2"),
    "set": ("used = {'a', 'b', ?}" + USED, "'c'", "'d'"),
    "dtype": ("used = torch.?" + USED, "float32", "float64"),
    "built-in": ("used = torch.?" + USED, "relu", "tanh"),
    "module": ("import ? as used" + USED, "math", "cmath"),
    "layer": ("used = nn.Sequential(nn.Dropout(?))" + USED, "0.1", "0.2"),
    "pattern": ("used = re.compile(?)" + USED, "'a'", "'b'"),
    "tensor": ("used = torch.tensor([[1, 2], [3, ?]]).bfloat16().T" + USED, "4", "5"),
    "sparse": ("used = torch.tensor([0, ?]).to_sparse()" + USED, "4", "5"),
    "array": ("used = numpy.array([[1, 2], [3, ?]]).T" + USED, "4", "5"),
    "generator": ("used = numpy.random.default_rng(?)" + USED, "1", "2"),
    "frame": (
        "used = pandas.DataFrame({'t': pandas.to_datetime([1, 2]), 'p': ['/a/x', ?]})" + USED,
        "'/a/y'",
        "'/b/y'",
    ),
    "categories": ("used = pandas.Series(pandas.Categorical([1], ?))" + USED, "[1, 2]", "[2, 1]"),
}


@pytest.mark.parametrize("name", EDITS)
def test_only_an_edit_of_what_a_target_uses_changes_it(cell, tmp_path, name):
    (code, one, other), file = EDITS[name], tmp_path / "code"
    first = sent(names := cell(code.replace("?", one)), file)
    assert pickle.loads(file.read_bytes())
    assert sent(names, file) == first  # Sending it has changed nothing.
    assert sent(cell("\nunused = 1\n" + code.replace("?", one)), file) == first
    assert sent(cell(code.replace("?", other)), file) != first


def test_docstrings_and_layout_do_not_count(cell, tmp_path):
    short = "class model:\n def f(self, a):\n  if a: return max(a, 1)"
    long = 'class model:\n "A."\n def f(self, a):\n  "B."\n  if a:\n   return max(\n a,\n 1)'
    assert sent(cell(short), tmp_path / "code") == sent(cell(long), tmp_path / "code")


def test_imported_random_functions_draw_from_the_generators_that_a_run_seeds(cell, tmp_path):
    code = "from random import uniform\nfrom numpy.random import rand\n"
    names = cell(code + "def model(): return uniform(0, 1), rand")
    first = sent(names, tmp_path / "code")
    names["model"]()[1]()
    assert sent(names, tmp_path / "code") == first
    copy = pickle.loads((tmp_path / "code").read_bytes())["model"]
    random.seed(1)
    assert copy() == (random.Random(1).uniform(0, 1), names["rand"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=nn.Linear(1, 1)", "instance of Linear.*Give the class Linear"),
        ("data={'train': []}", "instance of dict.*data=lambda"),
        ("callbacks=[threading.Event()]", "callbacks= was given an instance of Event"),
        ("callbacks={'a b': nn.Linear}", "'a b' is no name"),
        ("'model=mlp', model=nn.Linear", "model=mlp: model= is given too"),
        ("'model._target_=__main__.modle'", "modle is not defined. Did you mean model"),
        ("model=model", "`lock`, which model uses, cannot be sent"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(cell, arguments, message):
    names = cell("import evenstep\nlock = threading.Lock()\ndef model(): return lock")
    with pytest.raises(UsageError, match=message):
        exec(f"evenstep.run({arguments})", names)


def test_settings_must_be_strings():
    with pytest.raises(TypeError, match='as in "seed=1"'):
        evenstep.run(seed=1)
    with pytest.raises(TypeError, match="Unpack a list"):
        evenstep.run(["seed=1"])


def test_a_module_must_be_what_its_file_says(cell, tmp_path, monkeypatch):
    source = "WIDTH = 1\nclass Net:\n    def forward(self): return 1\n"
    (file := tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = cell("import edited\nmodel = edited.Net")
    monkeypatch.setitem(sys.modules, "edited", module := sys.modules.pop("edited"))
    file.write_text("# A comment.\n" + source)
    assert ("+model._target_", ["edited.Net"]) in sent(names, tmp_path / "code")[0]

    file.write_text(source.replace("1", "2"))
    with pytest.raises(UsageError, match=r"differs from its file in Net.forward, WIDTH"):
        sent(names, tmp_path / "code")
    names["model"] = importlib.reload(module).Net
    sent(names, tmp_path / "code")
    exec("model.forward = lambda self: 3", names)
    with pytest.raises(UsageError, match=r"differs from its file in Net.forward,"):
        sent(names, tmp_path / "code")
