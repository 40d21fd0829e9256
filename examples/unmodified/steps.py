"""The flags and the timed loop that the three scripts share."""

import argparse
import statistics
import time

import torch


def parser(description, **sizes):
    """The default sizes are for a GPU. On a CPU try --length 64 --width 128 --layers 1."""
    flags = argparse.ArgumentParser(description=description, epilog=parser.__doc__)
    for name, default in {**sizes, "steps": 40}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    has_gpu = torch.cuda.is_available()
    flags.set_defaults(
        device=torch.device("cuda" if has_gpu else "cpu"),
        dtype=torch.bfloat16 if has_gpu else torch.float32,
    )
    return flags


def run(flags, make_step):
    args = flags.parse_args()
    torch.manual_seed(0)
    step, seconds = make_step(args), []
    for _ in range(args.steps):
        began = time.perf_counter()
        result = step().item()
        seconds.append(time.perf_counter() - began)
    print(f"result {result:.4f}, {statistics.median(seconds) * 1e3:.2f} ms a step")
