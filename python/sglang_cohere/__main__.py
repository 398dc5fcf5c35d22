"""`python -m sglang_cohere` is the `sglang-cohere` command, for a checkout on PYTHONPATH."""

from sglang_cohere.cli.main import main

main()
