"""What fits: the plans of the KV pools, and what a set of devices holds."""
