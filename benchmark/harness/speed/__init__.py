"""Speed on a CPU, as a share of the machine's limits and beside other engines."""
