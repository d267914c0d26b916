"""Builds a rank's optimizers from the settings."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from evenstep.config import optimizers
from evenstep.config.optimizers import BuiltInOptimizer, CustomOptimizer, Optimizer
from evenstep.config.targets import bind
from evenstep.config.wording import counted, kind_name
from evenstep.errors import UsageError, listing
from evenstep.optim import custom, trials
from evenstep.optim.algorithms import adam
from evenstep.optim.groups import GroupKey, group_names, setting_of
from evenstep.optim.updater import Group, JointUpdater, TorchUpdater

log = logging.getLogger(__name__)


class Updaters:
    """Builds a rank's optimizers. Groups are made on the whole model, of which it may hold part."""

    def __init__(self, settings: Optimizer, model: nn.Module, checks: bool = True) -> None:
        """Groups the parameters. With `checks`, an optimizer that cannot be saved is refused."""
        self._settings, self._checks = settings, checks
        self._members = group_names(model, settings)
        parameters = dict(model.named_parameters())
        self._sizes = {name: parameter.numel() for name, parameter in parameters.items()}
        self._keys = {name: key for key, names in self._members.items() for name in names}
        owners = {key.owner for key in self._members}
        self._optimizers = {n: each for n, each in settings.optimizers().items() if n in owners}
        self._targets = {
            owner: trials.examine(self._target(owner, each, parameters))
            for owner, each in self._optimizers.items()
            if isinstance(each, CustomOptimizer)
        }
        self.needs_whole = {
            name
            for name, key in self._keys.items()
            if self._optimizers[key.owner].needs_whole_tensors or key.orthogonalised
        }
        traits = {owner: target.traits for owner, target in self._targets.items()}
        self.needs_closure = any(each.needs_closure for each in traits.values())
        self.needs_graph = any(each.needs_graph for each in traits.values())
        self._first = [n for n, each in traits.items() if each.needs_closure or each.needs_graph]
        """The optimizer that must step while the weights are still those of the gradients."""
        self.needs_all = bool(self._first) or any(each.couples for each in traits.values())
        if len(self._first) > 1:
            raise UsageError(
                f"{' and '.join(map(setting_of, self._first))} each need a closure or the "
                "gradient's graph, which the other's update would outdate. Give all their "
                "parameters to one such optimizer."
            )

    def build(self, tensors: Mapping[str, Tensor]) -> TorchUpdater | JointUpdater:
        """Returns the updater of these tensors, which are this rank's parameters or shards."""
        updaters = {}
        for owner in dict.fromkeys([*self._first, *self._optimizers]):
            own = {name: t for name, t in tensors.items() if self._keys[name].owner == owner}
            target = self._targets.get(owner)
            updaters[setting_of(owner)] = (
                target.updater(own, self._checks) if target else self._built_in(owner, own)
            )
        if len(updaters) == 1:
            return updaters.popitem()[1]
        owned = {
            setting_of(owner): {name for name, key in self._keys.items() if key.owner == owner}
            for owner in self._optimizers
        }
        kinds = (f"{setting_of(n)}={kind_name(each)}" for n, each in self._optimizers.items())
        return JointUpdater(" and ".join(kinds), updaters, owned)

    def state_after_one_update(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Returns the state by parameter name, after an update of these dummy parameters."""
        updater = self.build(tensors)
        closure = partial(trials.slope, tensors, self.needs_graph)
        closure()
        updater.step(closure=closure)
        state: dict[str, Any] = updater.state()["parameters"]
        return state

    def check_follows_rate(self, is_scheduled: bool) -> None:
        """Refuses a custom optimizer that ignores its groups' `lr`, if the settings vary that."""
        for target in self._targets.values():
            built_for = target.lr / target.peak if target.peak else 1.0
            has_factors = any(r.rate_factor != built_for for r in target.requests.values())
            if (is_scheduled or has_factors) and (deaf := trials.deaf_to_rate(target)):
                raise target.error(
                    f"updates {listing(deaf, 4)} alike whatever the lr in its param_groups, so the "
                    "scheduler and any rates from optimizer.groups, layer_decay or reference_batch "
                    "would be lost. Let it step by each group's lr without overwriting it, and "
                    "share its param_groups with any optimizer that it wraps. Or use "
                    "scheduler=constant, without a warm-up or those settings."
                )

    def report_split(self) -> None:
        """Logs which optimizer updates which parameters, if there are several."""
        split = defaultdict[str, list[str]](list)
        for name in filter(self._keys.__contains__, self._sizes):
            key = self._keys[name]
            settings = self._optimizers[key.owner]
            is_adamw = isinstance(settings, optimizers.Muon) and not key.orthogonalised
            split["adamw" if is_adamw else kind_name(settings)].append(name)
        for kind, names in split.items() if len(split) > 1 else ():
            size = counted(sum(self._sizes[name] for name in names), "parameter")
            weights = [name for name in names if not self._keys[name].exempt]
            vectors = ["biases and norms"] * (len(weights) < len(names))
            shown = [listing(_as_patterns(weights), 8)] * bool(weights) + vectors
            log.info("%s updates %s: %s.", kind, size, ", ".join(shown))

    def _built_in(self, owner: int | None, tensors: Mapping[str, Tensor]) -> TorchUpdater:
        """Returns an updater with all of this optimizer's groups, of which some may be empty."""
        settings, built, groups = self._optimizers[owner], [], []
        assert isinstance(settings, BuiltInOptimizer)
        kind = kind_name(settings)
        for orthogonalised, factory in _factories(settings).items():
            members = {
                key: [name for name in names if name in tensors]
                for key, names in self._members.items()
                if (key.owner, key.orthogonalised) == (owner, orthogonalised)
            }
            given = [
                {"params": [tensors[name] for name in names]} | self._request(key).options
                for key, names in members.items()
            ]
            if given:
                optimizer = custom.construct(setting_of(owner), kind, factory, given, settings.lr)
                built.append(optimizer)
                for (key, names), live in zip(members.items(), optimizer.param_groups, strict=True):
                    groups.append(Group(str(key), names, live, self._rate_factor(key)))
        return TorchUpdater(kind, built, groups, self._settings.lr)

    def _target(
        self, owner: int | None, settings: CustomOptimizer, parameters: Mapping[str, Tensor]
    ) -> custom.Target:
        requests = {key: self._request(key) for key in self._members if key.owner == owner}
        names = [name for name in parameters if self._keys.get(name) in requests]
        return custom.Target(
            setting_of(owner),
            settings.target,
            settings.lr,
            partial(bind, setting_of(owner), settings, supplied=1),
            {name: requests[self._keys[name]] for name in names},
            {name: custom.stand_in(parameters[name]) for name in names},
            self._settings.lr,
        )

    def _request(self, key: GroupKey) -> custom.Request:
        """Returns a group's own options. Its own weight decay applies to biases and norms too."""
        settings, arguments, is_exempt = self._settings, {}, key.exempt
        if key.index is not None:
            group = settings.groups[key.index]
            is_exempt = is_exempt and "weight_decay" not in group.arguments
            arguments = {} if group.kind else group.arguments  # Else they are its constructor's.
            if arguments and isinstance(settings, BuiltInOptimizer):
                checked = settings.for_group(group).arguments
                arguments = {name: checked[name] for name in arguments}
        return custom.Request(str(key), self._rate_factor(key), arguments, is_exempt, key.index)

    def _rate_factor(self, key: GroupKey) -> float:
        settings, own = self._settings, self._optimizers[key.owner]
        rate = None if key.index in (None, key.owner) else settings.groups[key.index or 0].lr
        if rate is None and isinstance(own, optimizers.Muon) and not key.orthogonalised:
            rate = own.adamw_lr
        peak = own.lr if rate is None else rate.given(own.lr)
        return (peak / settings.lr if settings.lr else 1.0) * settings.layer_decay**key.depth


def check_target(settings: Optimizer) -> None:
    """Refuses a misspelt target or argument without a model at hand."""
    for owner, each in settings.optimizers().items():
        if isinstance(each, CustomOptimizer):
            bind(setting_of(owner), each, supplied=1)


def _factories(settings: BuiltInOptimizer) -> dict[bool, Callable[..., Any]]:
    """Returns the optimizers' constructors, by whether their parameters are orthogonalised."""
    factory = partial(settings.import_implementation(), **settings.constructor_arguments)
    if isinstance(settings, optimizers.Muon):
        return {True: factory, False: partial(adam, is_decoupled=True, **settings.adamw_arguments)}
    return {False: factory}


def _as_patterns(names: list[str]) -> list[str]:
    """Returns the names, with one pattern for those that differ only in a block's number."""
    patterns = {n: ".".join("*" if p.isdecimal() else p for p in n.split(".")) for n in names}
    counts = Counter(patterns.values())
    return list(dict.fromkeys(p if counts[p] > 2 else n for n, p in patterns.items()))
