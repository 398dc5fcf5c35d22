"""What happens before a model is built: flags, the config and the checkpoint's files."""
