"""What we change in the scheduler: KV pools, LoRA, speculation and the guard against NaN."""
