"""Write the table of Megatron's flags from the installed megatron-core. Run it after an upgrade.

The reviewed columns are kept. A new flag has none, and the tests fail until they are filled in by hand.
"""

import json
from argparse import ArgumentParser
from importlib import metadata

from megatron.training.arguments import add_megatron_arguments

from yunmo_megatron.planning.flags import TABLE, describe_parser, review_of

parsed = describe_parser(add_megatron_arguments(ArgumentParser()))
flags = {flag: {**entry, **review_of(flag)} for flag, entry in parsed.items()}
rows = ",\n".join(f"{json.dumps(flag)}: {json.dumps(entry)}" for flag, entry in flags.items())
TABLE.write_text(f'{{"megatron-core": "{metadata.version("megatron-core")}", "flags": {{\n{rows}\n}}}}\n')
print(f"{len(flags)} flags written to {TABLE}")
if unreviewed := [f"--{flag}" for flag, entry in flags.items() if "status" not in entry]:
    print(f"Read where Megatron uses these, and fill in the columns of `Review`: {' '.join(unreviewed)}")
