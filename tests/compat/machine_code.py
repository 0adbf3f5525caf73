"""Finds races in a Hopper kernel's compiled code that show on a GPU only now and then.

A warpgroup product reads a left operand in registers while it runs, and nothing stops a later instruction from writing
them. Triton's pipelining can leave such a product running into a loop's next turn (its issue 9433).
A barrier that is set up and never used shares its memory with other data.
"""

import re

_WIDTHS = {".128": 4, ".64": 2, "WIDE": 2, "CS2R": 2, "M88.4": 4, "MT88.4": 4}
_WRITE_NO_REGISTER = "ST", "BAR", "R2UR", "ISETP", "FSETP", "RED", "SYNCS"


def _written(text):
    name = text.split()[0]
    if name.startswith(_WRITE_NO_REGISTER) or not (found := re.match(r"\S+ (?:P\w+, )?R(\d+)", text)):
        return set()
    width = next((width for word, width in _WIDTHS.items() if word in name), 1)
    return set(range(int(found[1]), int(found[1]) + width))


def overwritten_operands(listing):
    """The instructions, in what `cuobjdump -sass` prints, that write a register which a product may still read."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)}
    seen, paths, found = set(), [(0, (), frozenset())], set()
    while paths:
        at, groups, issued = path = paths.pop()  # the operands of each running group, and of the one being issued
        if at not in code or path in seen:
            continue
        seen.add(path)
        text = re.sub(r"^@\S+ ", "", code[at])
        is_certain = text == code[at]
        if text.startswith(("HGMMA", "QGMMA")):
            if operand := re.match(r"\S+ R\d+, R(\d+),", text):
                issued |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in text:
                groups, issued = (*groups, issued)[-4:], frozenset()
        elif text.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-left:] if (left := int(text.split()[-1], 16)) else ()
        elif text.startswith("BRA"):
            paths.append((int(text.split()[-1], 16), groups, issued))
            is_certain &= "," not in text
        elif _written(text) & issued.union(*groups):
            found.add(f"{at:x}: {text}")
        if not (is_certain and text.startswith(("BRA", "EXIT"))):
            paths.append((at + 16, groups, issued))
    return sorted(found)


def unused_barriers(ttgir):
    """The barriers, in a kernel's TritonGPU IR, that no further warp group is given. Their memory is not kept."""
    opening, _, rest = ttgir.partition("ttg.warp_specialize(")
    barriers = re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", opening)
    return set(barriers) - set(rest.partition(")")[0].split(", "))
