"""From the tokens of packed texts to a row for each text."""

from gpuffn.kernels.pooling import MAX_TOKENS, record_pooling
from gpuffn.ops.common import recorder
from gpuffn.runtime.tape import track_without_rule
from gpuffn.runtime.tensor import Tensor
from gpuffn.verify.proof import proven
from gpuffn.verify.uses import PoolingUse

MAX_TEXT_TOKENS = MAX_TOKENS


def pooled_texts(x: Tensor, texts: Tensor, modes: tuple[str, ...]) -> Tensor:
    """The result of each mode, side by side. It joins the open recorder.

    `texts` is u32 [texts, 4]: a text's first token, the first that counts, and the one after its last.
    """
    with proven(x.device, PoolingUse(modes)):
        output = record_pooling(recorder(), recorder().contiguous(x), texts, modes)
    track_without_rule("Pooling texts", [x], [output])
    return output
