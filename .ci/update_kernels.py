# SPDX-License-Identifier: Apache-2.0
"""Finds update kernels that would miss a GPU's memory bandwidth, in what nvcc made of them."""

import re
import subprocess
from collections import Counter

UPDATE_KERNEL = re.compile(r"UpdateKernel|DirectionKernel")
ENTRY = re.compile(r"\.entry (\w+)\(.*?^\}", re.MULTILINE | re.DOTALL)
SPILLS = re.compile(
    r"Function properties for (\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads"
)
# Such as ld.global.nc.v4.f32. Parameters, constants, shared and local memory are not tensors.
VECTOR_ACCESS = re.compile(r"\b(ld|st)(?!\.(?:param|const|shared|local))[\w.:]*\.v(\d)\.[a-z](\d+)")

# Every rule reads at least two fp32 or fp64 arrays in full packs, and writes at least one.
LEAST_WIDE = {"ld": 2, "st": 1}


def faults(ptx: str, ptxas_log: str) -> list[str]:
    """One line for each fault, given a file's PTX and what `ptxas -v` printed for it."""
    spilled = {name: int(stores) + int(loads) for name, stores, loads in SPILLS.findall(ptxas_log)}
    kernels = [entry for entry in ENTRY.finditer(ptx) if UPDATE_KERNEL.search(entry[1])]
    if not kernels:
        return ["found no update kernel"]
    found = []
    for kernel in kernels:
        problems = []
        if kernel[1] not in spilled:
            problems.append("is missing from the output of ptxas")
        elif spilled[kernel[1]] > 0:
            problems.append(f"spills registers ({spilled[kernel[1]]} bytes)")
        wide = Counter(
            kind
            for kind, lanes, bits in VECTOR_ACCESS.findall(kernel[0])
            if int(lanes) * int(bits) == 128
        )
        problems += [
            f"has {wide[kind]} 16-byte `{kind}`, expected {least} or more"
            for kind, least in LEAST_WIDE.items()
            if wide[kind] < least
        ]
        found += [f"{demangled(kernel[1])} {problem}" for problem in problems]
    return found


def demangled(symbol: str) -> str:
    return subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
