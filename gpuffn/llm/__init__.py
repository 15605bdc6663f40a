"""A loaded model as users see it: `load`, `Model`, `Encoder`, prompts and the memory plan."""
