"""Damage a GGUF's header at random. Each result must be planned and tokenized, or refused with a gf.Error, within a cap
on memory and time.

    python -m tests.support.fuzz_gguf FILE ROUNDS [SEED]
"""

import faulthandler
import random
import re
import resource
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import psutil

import gpuffn as gf
from gpuffn.io.gguf.header import read_header
from gpuffn.llm.generation_config import read_generation_config
from gpuffn.llm.plan import Plan

EDGES = [
    0,
    1,
    2,
    3,
    6,
    7,
    8,
    9,
    12,
    255,
    1000,
    2**16,
    2**20,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**63,
    2**64 - 1,
    0x7FC00000,
    0x7F800000,
]


def damaged(header, fields, rng):
    data = bytearray(header)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Most of a header is vocabulary, so half of the changes aim at the numbers that follow a name.
        at = (
            rng.choice(fields) + rng.choice([0, 4, 4, 4, 8, 12, 20]) if rng.random() < 0.5 else rng.randrange(len(data))
        )
        size = rng.choice([1, 4, 4, 8])
        value = rng.choice(EDGES) if rng.random() < 0.7 else rng.getrandbits(64)
        data[at : at + size] = (value % 256**size).to_bytes(size, "little")
    return data[: len(header)]


def main(path, rounds, seed=0):
    data, rng, outcomes = Path(path).read_bytes(), random.Random(int(seed)), Counter()
    with Path(path).open("rb") as file:
        header = data[: min(entry.offset for entry in read_header(file, path).tensors.values())]
    fields = [match.end() for match in re.finditer(rb"\w+\.[a-z_.0-9]+", header)]
    gf.load_tokenizer(path).encode("warm up")
    warnings.simplefilter("ignore")
    cap = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with tempfile.NamedTemporaryFile(suffix=".gguf") as copy:
        copy.write(data)
        for _ in range(int(rounds)):
            copy.seek(0)
            copy.write(damaged(header, fields, rng))
            copy.flush()
            faulthandler.dump_traceback_later(20, exit=True)
            try:
                plan = Plan(copy.name)
                plan.estimate()
                read_generation_config(plan.checkpoint.generation, plan.decoder.vocabulary)
                plan.checkpoint.load_tokenizer().encode("Some text")
                outcomes["accepted"] += 1
            except gf.Error:
                outcomes["refused"] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
