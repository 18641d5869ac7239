"""This package reads a checkpoint in Hugging Face's formats: its files, configs, tensors and tokenizer."""
