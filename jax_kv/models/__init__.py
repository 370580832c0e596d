"""Language models from Hugging Face checkpoints."""
