"""Check transformers' model types on "attn_dispatch" against eager attention, on the CPU."""

import argparse
import difflib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import transformers

from attn_dispatch.testing.architectures.page import markdown
from attn_dispatch.testing.architectures.verdicts import Verdict, check, model_classes


def main(arguments: Sequence[str] | None = None) -> int:
    """Print a verdict for each type. Return 1 if any differs."""
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("types", nargs="*", help="such as llama; by default all, in some minutes")
    parser.add_argument("--output", type=Path, help="also write a Markdown page to this file")
    options = parser.parse_args(arguments)
    for name in options.types:
        if name not in model_classes():
            close = " or ".join(difflib.get_close_matches(name, model_classes()))
            hint = f". Did you mean {close}?" if close else ""
            parser.error(f"this transformers has no auto class for the model type {name!r}{hint}")
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error(f"--output is {options.output}; expected a file in a directory that exists")
    results = {}
    for name in options.types or model_classes():
        verdict, inputs, note, error = results[name] = check(name)
        details = filter(None, (inputs and f"Inputs: {inputs}.", note, error))
        print(f"{name}: {verdict}.", *details, flush=True)
    if options.output:
        options.output.write_text(markdown(results), encoding="utf-8")
    return int(any(x.verdict is Verdict.DIFFERS for x in results.values()))


if __name__ == "__main__":
    transformers.logging.set_verbosity(logging.CRITICAL)
    sys.exit(main())
