"""Loads a model, works it hard, and prints what AMD's driver allocated. amdgpu_heaps.c must be preloaded.

python -m tests.drivers.heaps MODEL OPTIONS_AS_JSON [--work]
"""

import ctypes
import json
import sys

import gpuffn as gf
from gpuffn.runtime.graph import Graph


def count_decoding(model):
    """The graphs and the submits of each further token."""
    counts = {"graphs": 0, "submits": 0}

    def counted(owner, name, key):
        original = getattr(owner, name)

        def call(*arguments):
            counts[key] += 1
            return original(*arguments)

        setattr(owner, name, call)

    def generate(first, tokens):
        before = dict(counts)
        model.generate([first], max_tokens=tokens, temperature=0, ignore_eos=True)
        return {key: counts[key] - before[key] for key in counts}

    counted(Graph, "submit", "graphs")
    counted(gf.Device, "submit_one", "submits")
    generate(5, 4)
    short = generate(6, 4)
    long = generate(7, 12)
    return {key: (long[key] - short[key]) / 8 for key in counts}


def work(model):
    """A whole context, many rows of logits, and then a batch that would take more cache than there is room for."""
    options = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
    model.generate([1] * (model.context - 2), **options)
    model.score([2] * 8, [[3] * 500])
    model.generate_batch([[10 + index] * (model.context - 2) for index in range(8)], progress=False, **options)
    return count_decoding(model) | {"cache": model.engine.runner.cache.nbytes}


def main(path, options, *flags):
    model = gf.load(path, progress=False, **json.loads(options))
    report = work(model) if "--work" in flags else {}
    vram, host = (ctypes.c_uint64 * 2).in_dll(ctypes.CDLL(None), "peak_bytes")
    device = model.device
    report |= {"vram": vram, "host": host, "own": device.allocated_bytes, "moved": device.host_bytes}
    print(json.dumps(report | {"webgpu": device.info.webgpu, "context": model.context}))


if __name__ == "__main__":
    main(*sys.argv[1:])
