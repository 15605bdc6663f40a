"""LoRA on SmolLM2's Q4_K_M: the cost of a training step beside PEFT's, the cost in decoding, and the memory plan."""

import statistics
import time
from dataclasses import replace

import numpy as np
import peft
import torch
import transformers

import gpuffn as gf
from benchmarks.experts import decode
from benchmarks.report import Report
from gpuffn.bench.models import SHAPES, RandomLlama
from gpuffn.io.lora import LoRA
from gpuffn.llm.plan import Plan
from gpuffn.training.adapters import starting_pairs
from gpuffn.training.plan import TrainingPlan
from gpuffn.training.settings import Settings
from gpuffn.training.trainer import Trainer
from gpuffn.training.turns import Tokens
from tests.support import SMOLLM2, llama_cpp

BATCH, LENGTH, ROUNDS = 4, 32, 5
SETTINGS, RNG = Settings(steps=100), np.random.default_rng(0)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def batch():
    return RNG.integers(100, 40_000, (BATCH, LENGTH))


def peft_step():
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    oracle = peft.get_peft_model(oracle, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in oracle.parameters() if each.requires_grad])

    def step():
        ids = torch.tensor(batch())
        oracle(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return statistics.median(seconds(step) for _ in range(ROUNDS))


def large_plan():
    """From headers that say f16, so that the dtypes are Q4_K_M's."""
    checkpoint = RandomLlama("Llama 3.1 8B", SHAPES["Llama 3.1 8B"])
    checkpoint.tensors = {name: replace(each, dtype="f16") for name, each in checkpoint.tensors.items()}
    plan = Plan(checkpoint, "q4_k")
    return TrainingPlan.of(plan, starting_pairs(plan.decoder, None, SETTINGS), SETTINGS, 1024)


def main():
    report, path = Report("finetune"), llama_cpp.smollm2_gguf()
    model = gf.load(path)
    pairs, device = starting_pairs(model.decoder, None, SETTINGS), model.device
    plan = TrainingPlan.of(model.plan, pairs, SETTINGS, BATCH * LENGTH)
    trainer = Trainer(model.decoder, pairs, SETTINGS, BATCH * LENGTH, plan.scratch)

    def step(count=BATCH):
        trainer.loss([[Tokens.of(ids, 1) for ids in batch()[:count].tolist()]], 0)
        trainer.update(50)
        device.synchronize()

    def forward():  # the engine's own, with no LoRA, which also takes each token's loss
        ids = batch().ravel().tolist()
        model.score(ids[:1], [[*ids[1:], 0]])

    for count in range(1, BATCH + 1):  # every size of pack
        step(count)
    allocated = device.allocated_bytes
    forward()
    rounds = [(seconds(step), seconds(forward)) for _ in range(ROUNDS)]
    report.add(f"a step of {BATCH} × {LENGTH} tokens", statistics.median(a for a, _ in rounds), "s")
    report.add("the forward pass over its tokens", statistics.median(b for _, b in rounds), "s")
    report.add("a step over that", statistics.median(a / b for a, b in rounds), "×", at_most=4)
    report.add("PEFT's step on the CPU, in f32 and with no recomputation", peft_step(), "s")
    report.add("the plan", plan.total / 1e6, "MB")
    report.add("what it allocated, off the plan by", abs(allocated / plan.total - 1) * 100, "%", at_most=10)

    adapted = gf.load(path)
    adapted.set_lora(LoRA("trained", trainer.pairs()))
    slowdowns = [decode(model) / decode(adapted) for _ in range(2 * ROUNDS)][1:]
    report.add("a decode step with a rank-8 LoRA, over one without", statistics.median(slowdowns), "×", at_most=1.35)
    large = large_plan()
    report.add("the plan for Llama 8B's shape as Q4_K_M, at 1,024 tokens", large.total / 1e9, "GB", at_most=8)
    report.add("of that, the weights", large.weights / 1e9, "GB")


if __name__ == "__main__":
    main()
