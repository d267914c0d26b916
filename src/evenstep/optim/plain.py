from inspect import unwrap

from torch.optim import Optimizer


class PlainOptimizer(Optimizer):
    """torch hides these methods from its compiler by importing it, which takes over a second."""

    add_param_group = unwrap(Optimizer.add_param_group)
    state_dict = unwrap(Optimizer.state_dict)
    load_state_dict = unwrap(Optimizer.load_state_dict)
