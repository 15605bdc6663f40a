"""What Mesa's compilers print about one pipeline, parsed."""

import os
import re
from collections import Counter
from dataclasses import dataclass

MAX_REGISTERS = 128
"""With more, an RX 6800 holds under four waves a SIMD, too few to hide its memory's latency."""
# An RX 7900 has half as many again. Its compiler spends the spare ones on early loads, so there the need is what counts.
_REGISTER_BOUND = ("Pre-Sched VGPRs", 192) if os.environ.get("MOCK_GPU") == "navi31" else ("VGPRs", MAX_REGISTERS)
# Multiply-adds in one instruction, by the start of its name.
_FLOAT_PRODUCTS = {r"v_(fma|mac|mad_f|mad[am]k|mad_mix|mul_f)": 1, r"v_(pk_fma|pk_mul_f|dot2)": 2}
_BYTE_PRODUCTS = r"v_dot4"
_MATRIX_MULTIPLY_ADDS = 16**3 // 32  # for each lane, since gpuffn asks for subgroups of 32
_TO_FLOAT = r"v_cvt_f(32|16)_(ubyte|[ui](32|16))"


@dataclass(frozen=True)
class Loop:
    """One turn of a loop in AMD's machine code."""

    opcodes: Counter

    def count(self, pattern):
        return sum(count for opcode, count in self.opcodes.items() if re.match(pattern, opcode))

    @property
    def vector_instructions(self):
        return self.count("v_")

    @property
    def multiply_adds(self):
        """Beside matrix instructions or 8-bit dot products, arithmetic in floats only applies scales, so it is not counted."""
        floats = sum(width * self.count(pattern) for pattern, width in _FLOAT_PRODUCTS.items())
        return _MATRIX_MULTIPLY_ADDS * self.count("v_wmma") or 4 * self.count(_BYTE_PRODUCTS) or floats

    @property
    def weights(self):
        """The quantized weights that one lane takes in a turn, at B = 1.

        Each becomes a float once, by a conversion or by a subtraction from a power of two, and is multiplied once.
        Scales add a few more of each, which rounding down to a power of two drops. So a turn that is no power of two
        is undercounted, and looks slower than it is.
        """
        conversions = self.count(_TO_FLOAT)
        floats = conversions if 4 * conversions >= self.multiply_adds else self.count("v_(add|sub)_f32")
        return (1 << min(floats, self.multiply_adds).bit_length()) // 2


def loops_of(text):
    """By where they start and end. A loop runs from a label to the last branch back to it."""
    opcodes, starts, ends = [], {}, {}
    for line in text.splitlines():
        if label := re.fullmatch(r"(BB\d+):", line):
            starts[label[1]] = len(opcodes)
        elif re.match(r"\t\w+.*;", line):
            opcodes.append(re.sub(r"_e(32|64)$", "", line.split()[0]))
            if (target := re.search(r"branch\w* (BB\d+)", line)) and target[1] in starts:
                ends[starts[target[1]]] = len(opcodes)
    return {(start, end): Loop(Counter(opcodes[start:end])) for start, end in ends.items()}


def innermost_loops(text):
    loops = loops_of(text)
    # An inner loop that multiplies little, such as one that stages a tile, counts once in the loop around it.
    return [
        loop
        for (start, end), loop in loops.items()
        if not any(
            (first, last) != (start, end)
            and start <= first
            and last <= end
            and 4 * inner.multiply_adds >= loop.multiply_adds
            for (first, last), inner in loops.items()
        )
    ]


@dataclass(frozen=True)
class AmdReport:
    text: str

    def _statistic(self, name):
        values = re.findall(rf"^{name}: (\d+)", self.text, re.MULTILINE)
        assert values, f"the driver printed no {name!r}: {self.text[-500:]!r}"
        return max(map(int, values))

    @property
    def registers(self):
        return self._statistic("VGPRs")

    @property
    def scratch(self):
        return self._statistic("Scratch size")

    @property
    def main_loops(self):
        """Those that do the arithmetic: one for each weight that has code of its own."""
        loops = innermost_loops(self.text)
        most = max((loop.multiply_adds for loop in loops), default=0)
        return [loop for loop in loops if 2 * loop.multiply_adds > most]

    @property
    def figures(self):
        names = {"VGPRs": "VGPRs", "scratch": "Scratch size", "LDS": "LDS size", "instructions": "Instructions"}
        return {column: self._statistic(name) for column, name in names.items()}

    @property
    def faults(self):
        name, most = _REGISTER_BOUND
        faults = [f"{self._statistic(name)} registers"] if self._statistic(name) > most else []
        return [*faults, f"{self.scratch} bytes of scratch"] if self.scratch else faults


@dataclass(frozen=True)
class IntelReport:
    text: str

    @property
    def figures(self):
        """Of the widest variant, which is the one that runs."""
        pattern = r"^SIMD(\d+) shader: (\d+) instructions\..*? (\d+) cycles\. (\d+):(\d+) spills:fills, (\d+) sends"
        variants = [tuple(map(int, each)) for each in re.findall(pattern, self.text, re.MULTILINE)]
        assert variants, f"the driver printed no summary: {self.text[-500:]!r}"
        return dict(zip(("SIMD", "instructions", "cycles", "spills", "fills", "sends"), max(variants), strict=True))

    @property
    def faults(self):
        spills = self.figures["spills"]
        return [f"{spills} spills"] if spills else []
