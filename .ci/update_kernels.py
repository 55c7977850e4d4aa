# SPDX-License-Identifier: Apache-2.0
"""Finds update kernels that would miss a GPU's memory bandwidth, in what nvcc made of them."""

import re
import subprocess
from dataclasses import dataclass

import ptx

UPDATE_KERNEL = re.compile(r"UpdateKernel|DirectionKernel")
ENTRY = re.compile(r"\.entry (\w+)\(.*?^\}", re.MULTILINE | re.DOTALL)
RESOURCES = re.compile(
    r"Function properties for (\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads\n"
    r".*?Used (\d+) registers"
)
WIDE = r"\.(v4\.[busf]32|v2\.[busf]64)\s"

# LAMB's first pass over 8-bit moments is excused, as it stores only their codes.
NO_WIDE_STORE = "has no 16-byte `st`"

IRREGULAR = ", irregular"
MOST_REGISTERS = 128
# With 64 registers, half of a multiprocessor's 2,048 threads can be resident.
LEAN_KERNELS = {
    "UpdateKernel<AdamRule, float>, 4, 1": 64,
    "UpdateKernel<LionRule, float>, 4, 1": 64,
}


@dataclass
class Finding:
    name: str
    """The functor, its strip, and the threads that share a group of 8-bit codes."""
    registers: int
    faults: list[str]


def access_faults(text: str) -> list[str]:
    """Checks the loops over aligned strips. Each has a twin for the rest, with far more loads."""
    kernel = ptx.Kernel(text)
    loops = {head: loop for head, loop in kernel.loops().items() if kernel.tensor_loads(loop)}
    if len(loops) < 2:
        return ["has no loops over strips"]
    heads = sorted(loops, key=lambda head: len(kernel.tensor_loads(loops[head])))
    found = [fault for head in heads[: len(heads) // 2] for fault in loop_faults(kernel, head)]
    # An array that never got registers costs what a spill does, but ptxas does not call it one.
    if re.search(r"\b(ld|st)\.local", text):
        found.append("keeps data in local memory")
    return found


def loop_faults(kernel: ptx.Kernel, head: int) -> list[str]:
    loop = kernel.loops()[head]
    body = "\n".join(kernel.statements[at] for at in loop)
    found = []
    for kind in "ld", "st":
        if not re.search(rf"\b{kind}(\.global)?{WIDE}", body):
            found.append(f"has no 16-byte `{kind}`")
    if re.search(r"\b(ld|st)(\.v\d)?\.[busf]\d+\s.*\[%\w+\+\d+\]", body):
        found.append(
            "gives a thread more than one access to an array, which leaves gaps in a warp's"
        )
    if late := kernel.late_loads(head, loop):
        found.append(f"starts {len(late)} loads only after it has used an earlier one")
    return found


def inspect(code: str, ptxas_log: str) -> list[Finding]:
    """One for each update kernel, given a file's PTX and what `ptxas -v` printed for it."""
    resources = {symbol: list(map(int, rest)) for symbol, *rest in RESOURCES.findall(ptxas_log)}
    findings = []
    for entry in ENTRY.finditer(code):
        if not UPDATE_KERNEL.search(entry[1]):
            continue
        stores, loads, registers = resources[entry[1]]
        name = demangled(entry[1])
        # A kernel for strided arrays has no aligned loop, so only its registers are checked.
        faults = [] if name.endswith(IRREGULAR) else access_faults(entry[0])
        finding = Finding(name, registers, faults)
        if finding.name.startswith("DirectionKernel") and not finding.name.endswith(", 1"):
            finding.faults = [fault for fault in finding.faults if fault != NO_WIDE_STORE]
        if stores + loads > 0:
            finding.faults.append(f"spills registers ({stores + loads} bytes)")
        if registers > (most := LEAN_KERNELS.get(finding.name, MOST_REGISTERS)):
            finding.faults.append(f"takes more than {most} registers")
        findings.append(finding)
    return findings


def demangled(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", symbol], text=True).replace("fusestep::detail::", "")
    functor = re.search(r"TeamWalker<(.*?, \d+, \d+), \(StreamKinds\)(\d)>", name)
    return functor[1] + (IRREGULAR if functor[2] == "2" else "") if functor else name
