"""What gpuffn reads from its own GGUF, and llama.cpp does not."""

from gpuffn.io.checkpoint import Checkpoint


def caveats_of(checkpoint: Checkpoint) -> list[str]:
    """Say in what ways llama.cpp will compute other results from the GGUF of this checkpoint."""
    pooling = checkpoint.pooling
    if not pooling:
        return []
    omissions = []
    if pooling.task == "rerank" and checkpoint.has_tokenizer and checkpoint.tokenizer.closing.second_type:
        omissions.append("has no token types to tell a query from a document")
    if pooling.lowercase:
        omissions.append("does not put texts in lower case as sentence-transformers does")
    if pooling.prompts and not pooling.include_prompt:
        omissions.append("does not leave a prompt out of the pooling")
    return [
        f"llama.cpp {omission}, so its results differ from this model's. gpuffn's do not." for omission in omissions
    ]
