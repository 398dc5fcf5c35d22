"""What is in a LoRA adapter, and whether it fits the model."""
