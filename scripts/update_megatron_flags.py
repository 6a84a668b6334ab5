"""Write the table of Megatron's flags from the installed megatron-core. Run it after an upgrade."""

import json
from argparse import ArgumentParser
from importlib import metadata

from megatron.training.arguments import add_megatron_arguments

from yunmo_megatron.training.flags import TABLE, describe_parser

flags = describe_parser(add_megatron_arguments(ArgumentParser()))
rows = ",\n".join(f"{json.dumps(flag)}: {json.dumps(entry)}" for flag, entry in flags.items())
TABLE.write_text(f'{{"megatron-core": "{metadata.version("megatron-core")}", "flags": {{\n{rows}\n}}}}\n')
print(f"{len(flags)} flags written to {TABLE}")
