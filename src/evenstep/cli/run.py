from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from evenstep.cli.common import add_overrides, make_parser

if TYPE_CHECKING:
    from evenstep.launch.app import App


def main(argv: list[str]) -> int:
    parser = _parser()
    if {"-h", "--help"} & set(argv):
        parser.epilog = _list_groups()
    arguments = parser.parse_intermixed_args(argv)

    from hydra.types import RunMode

    from evenstep.launch.app import App
    from evenstep.launch.single import run_once
    from evenstep.runs.result import Status

    app = App(arguments.overrides, arguments.config_dir)
    if arguments.cfg or arguments.info:
        return _show(app, arguments)
    config = app.hydra_config_if_set(app.overrides)
    if arguments.multirun or (config and config.hydra.mode == RunMode.MULTIRUN):
        from evenstep.launch.multirun import multirun

        return multirun(app)
    outcome = run_once(app.job(app.overrides), config)
    return 0 if outcome.ending.status in (Status.FINISHED, Status.PAUSED) else 1


def _parser() -> ArgumentParser:
    parser = make_parser("run")
    add_overrides(parser)
    add = parser.add_argument
    add("-m", "--multirun", action="store_true", help="run every combination, as in seed=0,1,2")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="show the composed config instead")
    add("-p", "--package", metavar="SECTION", help="with --cfg, show only this section")
    add("--resolve", action="store_true", help="with --cfg, resolve the interpolations")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    add("-i", "--info", nargs="?", const="all", choices=topics, help="show how Hydra composes it")
    return parser


def _show(app: "App", arguments: Namespace) -> int:
    from evenstep.launch.compose import explaining_errors
    from evenstep.launch.sources import PRIMARY

    with explaining_errors():
        if arguments.cfg:
            options = arguments.cfg, arguments.package, arguments.resolve
            app.hydra.show_cfg(PRIMARY, app.overrides, *options)
        else:
            app.hydra.show_info(arguments.info, PRIMARY, app.overrides)
    return 0


def _list_groups() -> str:
    import textwrap

    from evenstep.launch import BUILT_IN_CONF

    lines = ["built-in choices:"]
    for group in sorted(path for path in BUILT_IN_CONF.iterdir() if path.is_dir()):
        names = ", ".join(sorted(file.stem for file in group.glob("*.yaml")))
        label = f"  {'+' * (group.name == 'experiment')}{group.name}=".ljust(16)
        lines.append(textwrap.fill(names, 80, initial_indent=label, subsequent_indent=" " * 16))
    return "\n".join([*lines, "", "Add --cfg job to a command to see all of its settings."])
