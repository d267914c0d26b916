from pathlib import Path

from evenstep.cli.common import add_run, make_parser


def main(argv: list[str]) -> int:
    parser = make_parser("export")
    add_run(parser)
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="a new folder, or a .safetensors or .pt file")
    add("--merge", action="store_true", help="add LoRA's adapters into the weights")
    arguments = parser.parse_args(argv)

    from evenstep.inference.export import export
    from evenstep.inference.trained import TrainedRun

    line = export(TrainedRun(arguments.run, arguments.best), arguments.out, arguments.merge)
    print(f"Wrote {arguments.out}. To load it:\n  {line}")
    return 0
