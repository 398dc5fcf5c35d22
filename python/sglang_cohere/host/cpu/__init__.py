"""The SGLang platform for a machine with no accelerator."""
