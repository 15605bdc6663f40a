"""From the tokens of packed texts to a row for each text."""

from gpuffn.kernels.operands import groups
from gpuffn.runtime.bindings import Read, Write
from gpuffn.runtime.kernel import builtin
from gpuffn.runtime.recorder import CommandRecorder
from gpuffn.runtime.tensor import Tensor

MAX_TOKENS = 1 << 15  # one invocation walks a text, and must stay under the drivers' loop cap
POOL = builtin(
    "pool.wgsl",
    {"input": Read(), "texts": Read("u32", quads=True), "output": Write()},
    dict.fromkeys(["count", "columns", "first_token", "end_token", "stride"], "u32"),
)


def record_pooling(recorder: CommandRecorder, x: Tensor, texts: Tensor, modes: tuple[str, ...]) -> Tensor:
    """`texts` is u32 [texts, 4]: a text's first token, the first that counts, and the one after its last."""
    (tokens, columns), count, step = x.shape, len(texts), recorder.device.span_bytes // 4 // x.shape[1]
    output = recorder.empty((count, len(modes) * columns))
    for index, mode in enumerate(modes):
        for first in range(0, tokens, step):
            POOL.record(
                recorder,
                groups(count * columns, 64),
                template={"mode": mode},
                input=x.span(first * columns, min(step, tokens - first), columns),
                texts=texts,
                output=output.span(index * columns, output.size - index * columns),
                count=count,
                columns=columns,
                first_token=first,
                end_token=first + step,
                stride=output.shape[1],
            )
    return output
