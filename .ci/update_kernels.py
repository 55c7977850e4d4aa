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
# Such as ld.global.nc.v4.f32: the kind, the state space if known, the lanes and the bits in each.
ACCESS = re.compile(
    r"\b(ld|st)(?:\.volatile)?(?:\.(param|const|shared|local|global)[\w.:]*?)?(?:\.v(\d))?\.[busf](\d+)\s"
)

# A rule reads at least a weight and one more array, and writes at least one.
LEAST_WIDE = {"ld": 2, "st": 1}


def access_faults(body: str) -> list[str]:
    wide: Counter[str] = Counter()
    narrow_bytes: Counter[str] = Counter()
    local = 0
    for kind, space, lanes, bits in ACCESS.findall(body):
        size = int(lanes or 1) * int(bits) // 8
        if space == "local":
            local += 1
        elif size == 16 and space in ("", "global"):
            wide[kind] += 1
        elif not space:  # a tensor: its address comes from a table, so nvcc knows no space for it
            narrow_bytes[kind] += size

    # An array that never got registers costs what a spill does, but ptxas does not call it one.
    found = [f"keeps data in local memory ({local} accesses)"] if local else []
    for kind, least in LEAST_WIDE.items():
        # Narrow accesses serve only tails and misaligned tensors, so each has a wide twin.
        expected = max(least, narrow_bytes[kind] // 16)
        if wide[kind] < expected:
            found.append(f"has {wide[kind]} 16-byte `{kind}`, expected {expected} or more")
    return found


def faults(ptx: str, ptxas_log: str) -> list[str]:
    """One line for each fault, given a file's PTX and what `ptxas -v` printed for it."""
    spilled = {name: int(stores) + int(loads) for name, stores, loads in SPILLS.findall(ptxas_log)}
    kernels = [entry for entry in ENTRY.finditer(ptx) if UPDATE_KERNEL.search(entry[1])]
    if not kernels:
        return ["found no update kernel"]
    found = []
    for kernel in kernels:
        problems = access_faults(kernel[0])
        if kernel[1] not in spilled:
            problems.append("is missing from the output of ptxas")
        elif spilled[kernel[1]] > 0:
            problems.append(f"spills registers ({spilled[kernel[1]]} bytes)")
        found += [f"{demangled(kernel[1])} {problem}" for problem in problems]
    return found


def demangled(symbol: str) -> str:
    """The functor's name, without Kokkos's wrappers."""
    name = subprocess.check_output(["c++filt", symbol], text=True).replace("fusestep::detail::", "")
    functor = re.search(r"\w*(UpdateKernel|DirectionKernel)(<.*?>)?", name)
    return functor[0] if functor else name
