"""Prints what a driver makes of Llama 8B's products: scripts/mock-gpu navi21 python -m tests.drivers.table"""

import argparse
import fnmatch
from pathlib import Path

import gpuffn as gf
from gpuffn.cli.common import print_table
from gpuffn.kernels.stages import Stage
from tests.drivers import llama_8b
from tests.drivers.compiler import IS_INTEL, compiled_for, listening

BATCHES = (1, 2, 4, 8, 17, 32, 64, 128, 512)


def loop_figures(report, batch):
    """Of one turn of the main loop. A shader with a loop for each weight has a figure for each."""
    columns = {
        "loop: vector": lambda loop: loop.vector_instructions,
        "multiply-adds": lambda loop: loop.multiply_adds,
        "each": lambda loop: f"{loop.vector_instructions / loop.multiply_adds:.2f}",
        "weights": lambda loop: loop.weights if batch == 1 else "-",
        "a weight": lambda loop: (
            f"{loop.vector_instructions / loop.weights:.2f}" if batch == 1 and loop.weights else "-"
        ),
        "loads": lambda loop: loop.count("(buffer|global)_load"),
        "LDS ops": lambda loop: loop.count("ds_"),
        "waits": lambda loop: loop.count("s_waitcnt"),
    }
    return {
        column: "/".join(dict.fromkeys(str(figure(loop)) for loop in report.main_loops)) or "-"
        for column, figure in columns.items()
    }


def product_rows(device, compiled, name, batch, options, dump):
    commands = llama_8b.dispatches(llama_8b.record(device, name, batch, **options))
    for label in dict.fromkeys(command.label for command in commands):
        same = [command for command in commands if command.label == label]
        shader, case = compiled_for(same[0], compiled), f"{name}_b{batch}"
        case += "" if label == name else f"+{label.removeprefix(name).strip(' ._:,')}"
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
            (dump / f"{case}.wgsl").write_text(shader.code)
            (dump / f"{case}.s").write_text(shader.report.text)
        groups = str(min(map(llama_8b.workgroups, same))) + (f" × {len(same)}" if len(same) > 1 else "")
        row = {"case": case, "shader": shader.shader, "workgroups": groups} | shader.report.figures
        yield row if IS_INTEL else row | loop_figures(shader.report, batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names or patterns, such as ffn_q4k_b1 or '*_b512'")
    parser.add_argument("--dump", type=Path, help="a folder for each case's WGSL and machine code")
    parser.add_argument("--precision")
    parser.add_argument("--variant")
    parser.add_argument("--stage", choices=[stage.name.lower() for stage in Stage], default="any")
    arguments = parser.parse_args()
    options = {key: value for key in ("precision", "variant") if (value := getattr(arguments, key))}
    options["stage"] = Stage[arguments.stage.upper()]
    chosen = [
        (name, batch)
        for batch in BATCHES
        for name in llama_8b.PRODUCTS
        if any(fnmatch.fnmatch(f"{name}_b{batch}", pattern) for pattern in arguments.cases)
    ]
    if not chosen:
        parser.error(f"a case is one of {list(llama_8b.PRODUCTS)}, then _b and one of {BATCHES}")
    with listening() as compiled:
        device = gf.Device()
        print(f"{device.info.name}, {device.info.driver}", flush=True)
        rows = [row for case in chosen for row in product_rows(device, compiled, *case, options, arguments.dump)]
    print_table(list(rows[0]), [[str(value) for value in row.values()] for row in rows])


if __name__ == "__main__":
    main()
