"""What we read in Hugging Face's formats: a checkpoint's files, configs and tokenizer."""
