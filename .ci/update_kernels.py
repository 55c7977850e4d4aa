# SPDX-License-Identifier: Apache-2.0
"""Finds kernels of the step that would miss a GPU's memory bandwidth, in the compiler's output.

A sweep must keep within its limit of registers, and neither spill nor use local memory. For CUDA,
its loop over aligned strips must also move 16 bytes at once, touch each array once, and start all
loads before it uses one. The norm's kernel must start four such loads first.
"""

import re
import subprocess
from dataclasses import dataclass

import ptx

# The last is the mangled name of the norm's functor, `Measure`.
INSPECTED = re.compile(r"SweepKernel|TeamWalker.*7MeasureE")
ENTRY = re.compile(r"\.entry (\w+)\(.*?^\}", re.MULTILINE | re.DOTALL)
RESOURCES = re.compile(
    r"Function properties for (\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads\n"
    r".*?Used (\d+) registers"
)
HIP_RESOURCES = re.compile(
    r"Function Name: (\w+).*? VGPRs: (\d+).*?ScratchSize \[bytes/lane\]: (\d+)"
    r".*?VGPRs Spill: (\d+)",
    re.DOTALL,
)
WIDE = r"\.(v4\.[busf]32|v2\.[busf]64)\s"

# LAMB's first pass over 8-bit moments is excused, as it stores only their codes.
NO_WIDE_STORE = "has no 16-byte `st`"

LOCAL_MEMORY = "keeps data in local memory"
IRREGULAR = ", irregular"
MOST_REGISTERS = 128
# With 64 registers, half of a multiprocessor's 2,048 threads can be resident.
LEAN_KERNELS = {"AdamRule, float, 4, 1": 64, "LionRule, float, 4, 1": 64}
# A compute unit of gfx90a has twice the registers. With 168, three teams fit, and with 128 four.
HIP_MOST_REGISTERS = 256
HIP_LEAN_KERNELS = {"AdamRule, float, 4, 1": 168, "LionRule, float, 4, 1": 128}
NORM_KERNEL = "ChunkKernel<Measure>, 4, 1"
REQUIRED_KERNELS = {NORM_KERNEL, *LEAN_KERNELS}
NORM_LOADS = 4
NORM_WIDTHS = 3  # of 16, 32 and 64 bits


@dataclass
class Finding:
    name: str
    """The pass and its arithmetic, its strip, and the threads that share a group of 8-bit codes."""
    registers: int
    faults: list[str]


def access_faults(text: str) -> list[str]:
    """Checks the loops over aligned strips. Each has a twin for the rest, with far more loads."""
    kernel = ptx.Kernel(text)
    loops = {head: loop for head, loop in kernel.loops().items() if kernel.tensor_loads(loop)}
    if len(loops) < 2:
        return ["has no loops over strips"]
    heads = sorted(loops, key=lambda head: len(kernel.tensor_loads(loops[head])))
    return [fault for head in heads[: len(heads) // 2] for fault in loop_faults(kernel, head)]


def norm_faults(text: str) -> list[str]:
    """Each width of gradient needs a loop that starts several 16-byte loads before it uses one."""
    kernel = ptx.Kernel(text)
    deep = 0
    for head, loop in kernel.loops().items():
        loads = [kernel.statements[at] for at in kernel.tensor_loads(loop)]
        are_wide = len(loads) >= NORM_LOADS and all(re.search(WIDE, load) for load in loads)
        deep += are_wide and not kernel.late_loads(head, loop)
    if deep < NORM_WIDTHS:
        return [f"has {NORM_LOADS} loads in flight in {deep} of its {NORM_WIDTHS} loops"]
    return []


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


def register_faults(registers: int, most: int) -> list[str]:
    return [f"takes more than {most} registers"] if registers > most else []


def inspect_cuda(code: str, ptxas_log: str) -> list[Finding]:
    """One for each inspected kernel, given a file's PTX and what `ptxas -v` printed for it."""
    resources = {symbol: list(map(int, rest)) for symbol, *rest in RESOURCES.findall(ptxas_log)}
    findings = []
    for entry in ENTRY.finditer(code):
        if not INSPECTED.search(entry[1]):
            continue
        stores, loads, registers = resources[entry[1]]
        name = demangled(entry[1])
        faults = []
        # A kernel for strided arrays has no aligned loop, so only its registers are checked.
        if not name.endswith(IRREGULAR):
            # The workspace of matrices is not aligned, and their sweeps take little of the time.
            if not name.startswith(("MuonRule", "SoapRule")):
                faults = (norm_faults if name == NORM_KERNEL else access_faults)(entry[0])
            # An array that never got registers costs what a spill does, but is not called one.
            if re.search(r"\b(ld|st)\.local", entry[0]):
                faults.append(LOCAL_MEMORY)
        if name.startswith("LambRule::FindDirection") and not name.endswith(", 1"):
            faults = [fault for fault in faults if fault != NO_WIDE_STORE]
        if stores + loads > 0:
            faults.append(f"spills registers ({stores + loads} bytes)")
        faults += register_faults(registers, LEAN_KERNELS.get(name, MOST_REGISTERS))
        findings.append(Finding(name, registers, faults))
    return findings


def inspect_hip(remarks: str) -> list[Finding]:
    """The same, given Clang's remarks on the resources of a file's kernels."""
    findings = []
    for symbol, *numbers in HIP_RESOURCES.findall(remarks):
        if not INSPECTED.search(symbol):
            continue
        registers, scratch, spilled = map(int, numbers)
        name = demangled(symbol)
        faults = register_faults(registers, HIP_LEAN_KERNELS.get(name, HIP_MOST_REGISTERS))
        if spilled > 0:
            faults.append(f"spills {spilled} registers")
        elif scratch > 0 and not name.endswith(IRREGULAR):
            faults.append(f"{LOCAL_MEMORY} ({scratch} bytes)")
        findings.append(Finding(name, registers, faults))
    return findings


def demangled(symbol: str) -> str:
    name = subprocess.check_output(["c++filt", symbol], text=True)
    name = re.sub(r"fusestep::detail::|\(anonymous namespace\)::", "", name)
    # A sweep is known by its pass, or by its rule if that lists no passes.
    name = re.sub(r"UpdateElements<(\w+)>", r"\1", name)
    name = re.sub(
        r"SweepKernel<\w+, ([\w:]+, \w+), FormatList<.*?>( >)*(?=, \d+, \d+, \(Feed)", r"\1", name
    )
    functor = re.search(r"TeamWalker<(.*?, \d+, \d+), \(FeedKinds\)(\d)>", name)
    return functor[1] + (IRREGULAR if functor[2] == "2" else "") if functor else name
