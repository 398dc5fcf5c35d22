"""Other engines, each in a process of its own. These modules import little of ours."""
