"""Answer each line of a JSON Lines file, {"prompt": "..."}, on Ray actors. A bad line gets an error and costs no other.

    python demos/ray_jsonl.py demos/prompts.jsonl answers

The folder `answers` gets JSON Lines files, in no order; each row has its `line` of the input. Set RAY_ADDRESS to use a
cluster, where every node must see the input and the output.
"""

import argparse
import json

import ray

from gpuffn.ray import Generate


def parse(line: bytes) -> dict:
    row = {"line": line.decode("utf-8-sig", errors="replace"), "prompt": "", "error": ""}
    try:
        prompt = json.loads(line)["prompt"]
        prompt.encode()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return row | {"error": 'A line must be a JSON object with text under "prompt"'}
    return row | {"prompt": prompt}


def rows(file: dict) -> list[dict]:
    """Ray's own readers fail a whole file for one bad line, or break lines at U+2028."""
    return [parse(line) for line in file["bytes"].splitlines() if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--gpus", type=float, default=0, help="for each actor")
    parser.add_argument("--max-tokens", type=int, default=32)
    arguments = parser.parse_args()

    lines = ray.data.read_binary_files(arguments.input).flat_map(rows).repartition(target_num_rows_per_block=32)
    answers = lines.map_batches(
        Generate,
        fn_constructor_args=[arguments.model],
        fn_constructor_kwargs={"chat": True, "max_tokens": arguments.max_tokens},
        compute=ray.data.ActorPoolStrategy(size=arguments.actors),
        batch_size=32,
        num_cpus=0.25,  # the work is the adapter's, and reading and writing need a CPU too
        num_gpus=arguments.gpus,
    )
    answers.write_json(arguments.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
