"""Programs that a user would write on `sgl.Engine`."""
