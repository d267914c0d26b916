from evenstep.config.plan import DataSize, make_plan
from evenstep.config.settings import validate


def make_settings(**changes):
    """Keys are written with `__` for the dot."""
    names = {
        "model": "mlp",
        "data": "digits",
        "task": "classification",
        "optimizer": "adamw",
        "scheduler": "constant",
        "precision": "fp32",
        "parallel": "ddp",
        "hardware": "auto",
    }
    tree = {group: {"name": name} for group, name in names.items()}
    tree["train"] = {"batch_size": 32, "duration": 100}
    for key, value in changes.items():
        section, _, name = key.partition("__")
        tree[section] = {**tree.get(section, {}), name: value} if name else value
    return validate(tree)


def plan_for(samples=1000, tokens=None, **changes):
    return make_plan(make_settings(**changes), DataSize(samples, val=10, tokens_per_sample=tokens))
