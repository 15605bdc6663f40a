"""Answer each line of a JSON Lines file, {"prompt": "..."}, on Ray actors. A bad line gets an error and costs no other.

    python demos/ray_jsonl.py demos/prompts.jsonl answers

The folder `answers` gets JSON Lines files, in no order; each row has its `line` of the input. Set RAY_ADDRESS to use a
cluster, where every node must see the input and the output.
"""

import argparse
import json

import ray

from gpuffn.ray import Generate


def parse(row: dict) -> dict:
    line = row["text"]
    try:
        prompt = json.loads(line)["prompt"]
        prompt.encode()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {"line": line, "prompt": "", "error": 'A line must be a JSON object with text under "prompt"'}
    return {"line": line, "prompt": prompt, "error": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--gpus", type=float, default=0, help="for each actor")
    parser.add_argument("--max-tokens", type=int, default=32)
    arguments = parser.parse_args()

    lines = ray.data.read_text(arguments.input, encoding="utf-8-sig")
    answers = lines.map(parse).map_batches(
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
