"""The kinds of vocabulary that a GGUF can hold, each read and written in one file, and the habits of their families."""
