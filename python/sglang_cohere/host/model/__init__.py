"""The runtime that a model is built with, and how SGLang loads and reads its weights."""
