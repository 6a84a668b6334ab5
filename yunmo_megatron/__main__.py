"""`python -m yunmo_megatron`, the same program as `yunmo`."""

import sys

from yunmo_megatron.cli import main

if __name__ == "__main__":
    sys.exit(main())
