"""Hugging Face's formats: config.json, safetensors, tokenizer.json and PEFT, in a folder or on the Hub."""
