"""Readers of Hugging Face's formats: a checkpoint's files, configs, tensors and tokenizer."""
