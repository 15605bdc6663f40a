"""Fine-tuning a LoRA on a frozen, packed model."""
