"""What we change in the scheduler: KV pools, speculation and LoRA."""
