"""Serves Cohere's open models on stock SGLang. These names are the whole public Python API."""

from sglang_cohere.evals.results import ResultError, read_results
from sglang_cohere.spec import ConfigError, ModelSpec, parse_spec
from sglang_cohere.weights.config_file import read_config

__all__ = ["ConfigError", "ModelSpec", "ResultError", "parse_spec", "read_config", "read_results"]
