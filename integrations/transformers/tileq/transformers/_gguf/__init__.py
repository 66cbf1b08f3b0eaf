"""Loads a GGUF file as a transformers model, with its matrices packed and left in the file."""
