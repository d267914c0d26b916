import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from evenstep.cli.common import add_overrides, make_parser
from evenstep.errors import UsageError

if TYPE_CHECKING:
    from evenstep.compose.app import App


def main(argv: list[str]) -> int:
    parser = _parser()
    if {"-h", "--help"} & set(argv):
        parser.epilog = _list_groups()
    arguments = parser.parse_intermixed_args(argv)

    if len(arguments.overrides) == 1:
        _refuse_a_run_folder(arguments.overrides[0])

    from evenstep.compose.app import App

    app = App(arguments.overrides, arguments.config_dir)
    if arguments.cfg or arguments.info:
        return _show(app, arguments)
    if arguments.multirun or app.asks_for_sweep():
        return _multirun(app, is_single=False)
    job = app.job(app.overrides)
    if job.settings.hardware.name.startswith("slurm"):
        return _multirun(app, is_single=True)

    from evenstep.launch.single import run_once
    from evenstep.runs import uploads

    outcome = run_once(job, app.hydra_config_if_set(app.overrides))
    is_unsent = outcome.folder and uploads.has_failed(outcome.folder, job.settings)
    return 0 if outcome.ending.status in ("finished", "paused") and not is_unsent else 1


def _refuse_a_run_folder(argument: str) -> None:
    """Alone, it looks as if it would resume the run. Only the settings do, so name them."""
    if "=" in argument and not argument.startswith("run_dir="):
        return

    from evenstep.config.wording import as_override
    from evenstep.runs.folder import RunFolder

    path = Path(argument.removeprefix("run_dir="))
    if not (result := RunFolder(path).read_result()) or not result.arguments:
        return
    own = [text for text in result.arguments if not text.startswith("train.stop_after=")]
    command = shlex.join(["evenstep", "run", *own, as_override("run_dir", str(path.absolute()))])
    raise UsageError(
        f"{argument}: a run goes on from its command, and not from its folder alone. "
        f"In {result.workdir}, or wherever its code and config files now are, run:\n  {command}"
    )


def _multirun(app: "App", is_single: bool) -> int:
    from evenstep.launch.multirun import multirun

    return multirun(app, is_single)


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
    from evenstep.compose.composer import explaining_errors
    from evenstep.compose.sources import PRIMARY

    with explaining_errors(), app.hiding_secrets():
        if arguments.cfg:
            options = arguments.cfg, arguments.package, arguments.resolve
            app.hydra.show_cfg(PRIMARY, app.overrides, *options)
        else:
            app.hydra.show_info(arguments.info, PRIMARY, app.overrides)
    return 0


def _list_groups() -> str:
    import textwrap

    from evenstep.compose import BUILT_IN_CONF, BUILT_IN_SWEEPS

    lines = ["built-in choices:"]
    for group in sorted(path for path in BUILT_IN_CONF.iterdir() if path.is_dir()):
        names = ", ".join(sorted(file.stem for file in group.glob("*.yaml")))
        label = f"  {'+' * (group.name == 'experiment')}{group.name}=".ljust(16)
        lines.append(textwrap.fill(names, 80, initial_indent=label, subsequent_indent=" " * 16))
    sweeps = ", ".join(sorted(file.stem for file in BUILT_IN_SWEEPS.glob("*.yaml")))
    lines.append(f"  {'+sweep=':<14}{sweeps}")
    return "\n".join([*lines, "", "Add --cfg job to a command to see all of its settings."])
