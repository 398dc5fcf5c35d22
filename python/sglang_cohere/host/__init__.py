"""Every hook into SGLang."""
