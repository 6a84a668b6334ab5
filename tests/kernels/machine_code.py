"""Faults of `ptxas` that only a kernel's machine code shows."""

import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"\*/\s+(?:@!?U?P\d\s+)?(\S+) ?(.*?) ?;")


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def _written(name, operands):
    target = re.match(r"(?:P\w, )?R(\d+)\b", operands)
    if not target or name.startswith(("ST", "RED", "R2UR", "WARPSYNC")):
        return range(0)
    count = 4 if ".128" in name or name.endswith("88.4") else 2 if re.search(r"\.64|WIDE|CS2R|88\.2", name) else 1
    return range(int(target[1]), int(target[1]) + count)


def lost_operands(sass):
    """The products whose left operand is set before a loop, and overwritten later within it.

    `ptxas` 12.8 can give the registers of an operand that no round of a loop changes to another product's operand. Only
    the first round is then right.
    """
    code, labels, loops = [], {}, []
    for line in sass.splitlines():
        if line.startswith(".L_x"):
            labels[line.rstrip(":")] = len(code)
        elif found := _INSTRUCTION.search(line):
            after_a_wait = any(name.startswith("SYNCS.PHASECHK") for name, _ in code[-2:])  # its retry lies elsewhere
            if found[1] == "BRA" and (label := re.search(r"\.L_x_\d+", found[2])[0]) in labels and not after_a_wait:
                loops.append((labels[label], len(code)))
            code.append(found.groups())
    written, lost = [set(_written(*instruction)) for instruction in code], []
    for at, (name, operands) in enumerate(code):
        if "GMMA" in name and (left := re.match(r"R\d+, R(\d+),", operands)):
            registers = set(range(int(left[1]), int(left[1]) + 4))
            for start, end in loops:
                if start <= at < end and (registers - set().union(*written[start:at])) & set().union(*written[at:end]):
                    lost.append(f"{name} {operands}")
    return lost
