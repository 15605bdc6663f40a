"""What a GGUF leaves out, and what gpuffn reads from its own GGUF and llama.cpp does not."""

from gpuffn.io.checkpoint import Checkpoint


def _vision_caveats(checkpoint: Checkpoint) -> list[str]:
    if not checkpoint.lora or not checkpoint.lora.changes_vision:
        return []
    return [
        f"{checkpoint.lora.name} also changes the vision tower, and that part is not merged. Text is not affected, "
        "but with the base's tower, answers about images will differ from the fine-tuned model's."
    ]


def _pooling_caveats(checkpoint: Checkpoint) -> list[str]:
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


def caveats_of(checkpoint: Checkpoint) -> list[str]:
    """Say in what ways the GGUF of this checkpoint will give other results, in llama.cpp or anywhere."""
    return _vision_caveats(checkpoint) + _pooling_caveats(checkpoint)
