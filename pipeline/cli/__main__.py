"""`python -m refit.pipeline.cli` is the `refit` command."""

import sys

from refit.pipeline.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
