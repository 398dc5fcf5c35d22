"""What SGLang does without our hooks. A failure here means that a hook may be removable."""
