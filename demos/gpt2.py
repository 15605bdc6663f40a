"""GPT-2, generating text through one captured graph. It needs safetensors. python demos/gpt2.py [PROMPT] [TOKENS]"""

import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import gpuffn as gf

REPOSITORY = "openai-community/gpt2"
LAYERS, HEADS, HEAD_SIZE, MAX_TOKENS = 12, 12, 64, 1024
Weights = Mapping[str, np.ndarray]


class Affine(gf.nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = gf.nn.Parameter(weights[f"{name}.weight"].T)  # GPT-2 stores [inputs, outputs]
        self.bias = gf.nn.Parameter(weights[f"{name}.bias"])

    def __call__(self, x: gf.Tensor) -> gf.Tensor:
        return gf.linear(x, self.weight, self.bias)


class Norm(Affine):
    def __call__(self, x: gf.Tensor) -> gf.Tensor:
        return gf.layer_norm(x, self.weight, self.bias)


class Block(gf.nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.ln_1, self.ln_2 = Norm(weights, f"{name}.ln_1"), Norm(weights, f"{name}.ln_2")
        self.qkv, self.out = Affine(weights, f"{name}.attn.c_attn"), Affine(weights, f"{name}.attn.c_proj")
        self.up, self.down = Affine(weights, f"{name}.mlp.c_fc"), Affine(weights, f"{name}.mlp.c_proj")

    def __call__(self, x: gf.Tensor, cache: gf.Tensor, slot: gf.Tensor, mask: gf.Tensor) -> tuple[gf.Tensor, gf.Tensor]:
        qkv = self.qkv(self.ln_1(x)).reshape(3, HEADS, 1, HEAD_SIZE)
        cache = gf.where(slot, qkv[1:], cache)
        x = x + self.out(gf.attention(qkv[0], cache[0], cache[1], mask=mask).reshape(x.shape))
        return x + self.down(gf.gelu(self.up(self.ln_2(x)), approximate="tanh")), cache


class GPT2(gf.nn.Module):
    def __init__(self, weights: Weights) -> None:
        self.wte, self.wpe = gf.nn.Parameter(weights["wte.weight"]), gf.nn.Parameter(weights["wpe.weight"])
        self.blocks = [Block(weights, f"h.{layer}") for layer in range(LAYERS)]
        self.ln_f = Norm(weights, "ln_f")

    def __call__(self, token: gf.Tensor, position: gf.Tensor, caches: list[gf.Tensor]) -> list[gf.Tensor]:
        """The next token's logits, and then each layer's keys and values with this token's among them."""
        places, updated = gf.arange(caches[0].shape[-2]), []
        slot, mask = places[:, None] == position, gf.where(places <= position, 0.0, -np.inf)
        x = gf.embedding(token, self.wte) + gf.embedding(position, self.wpe)
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(x, cache, slot, mask)
            updated.append(cache)
        return [gf.linear(self.ln_f(x), self.wte)[0], *updated]


def generate(model: GPT2, prompt: Sequence[int], count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each of `count` most likely tokens, with the logits that chose it."""
    if not prompt or count < 1 or (length := len(prompt) + count - 1) > MAX_TOKENS:
        raise ValueError(f"GPT-2 needs a prompt and a count, which together are at most {MAX_TOKENS} tokens")
    token, position = gf.zeros(1, "i32"), gf.zeros(1, "i32")
    caches = [gf.zeros((2, HEADS, length, HEAD_SIZE)) for _ in model.blocks]
    with gf.CommandRecorder() as recorder:
        logits, *updated = model(token, position, caches)
        for new, old in zip([*updated, position + 1], [*caches, position], strict=True):
            recorder.copy(new, old)
        step = recorder.capture()
    tokens = list(prompt)
    for index in range(length):
        token.write([tokens[index]])
        step.replay()
        if index == len(tokens) - 1:
            values = logits.numpy()
            tokens.append(int(values.argmax()))
            yield tokens[-1], values


def load() -> tuple[GPT2, Tokenizer]:
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return GPT2(weights), Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def main(prompt: str = "The GPU is", count: str = "20") -> None:
    model, tokenizer = load()
    tokens = [token for token, _ in generate(model, tokenizer.encode(prompt).ids, int(count))]
    print(prompt + tokenizer.decode(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
