"""The same as `evenstep run`."""

import sys

from evenstep.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "run")
    sys.exit(main())
