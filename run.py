"""The same as `evenstep run`."""

import sys

from evenstep.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
