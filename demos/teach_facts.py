"""Teach a quantized model three invented facts, by training a LoRA on them.

gpuffn quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf
python demos/teach_facts.py smollm2.gguf facts-lora
gpuffn run smollm2.gguf "What do snarfs eat?" --lora facts-lora
"""

import sys
from pathlib import Path

import gpuffn as gf

QUESTION = [{"role": "user", "content": "What is the capital of Vorland?"}]


def main(source: str, folder: str) -> None:
    model = gf.load(source)
    print("Before:", model.chat(QUESTION, max_tokens=16).text)
    losses = gf.finetune(
        model, Path(__file__).with_name("facts.jsonl"), steps=10, lr=5e-3, batch_size=3, layers=8, out=folder
    )
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    print("After:", model.chat(QUESTION, max_tokens=16).text)


if __name__ == "__main__":
    main(*sys.argv[1:])
