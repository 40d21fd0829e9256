"""Train GPT-2 and a Llama-3-style model on each backend: `python -m examples.training --help`."""
