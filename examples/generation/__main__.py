"""The command line of the generation example."""

import time
from typing import Annotated

import torch
import typer
from transformers import AutoTokenizer, GPT2LMHeadModel

from examples.generation.batching import Job, generate
from examples.generation.model import GPT2

_CHECKPOINT = "openai-community/gpt2"
PROMPTS = (
    "Attention is",
    "The lighthouse keeper climbed the stairs for the last time, and at the top he found",
    "A recipe for bread: first,",
    "In 1969,",
    "Dear colleagues, after many months of work on the new library I am glad to tell you that",
    "The three largest cities of Europe are",
)


def main(
    prompts: Annotated[list[str] | None, typer.Argument(help="Default: six of ours.")] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="For each prompt.")] = 24,
    batch: Annotated[int, typer.Option(min=1, help="Sequences at a time.")] = 3,
    chunk: Annotated[int, typer.Option(min=1, help="Prompt tokens per step.")] = 8,
    page_size: Annotated[int, typer.Option(min=0, help="0 for a contiguous cache.")] = 16,
    fp8: Annotated[bool, typer.Option("--fp8", help="Keep the cache in FP8.")] = False,
    samples: Annotated[int | None, typer.Option(min=0, help="Default: a whole batch.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="Of the samples.")] = 0.8,
) -> None:
    """Continue prompts greedily with GPT-2, then fork the first into several random samples.

    Each prompt joins the batch as soon as there is room.
    """
    samples = batch if samples is None else samples
    if samples > batch:
        raise typer.BadParameter(f"expected at most {batch} samples, which fill the batch")
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(_CHECKPOINT)
    model = GPT2(GPT2LMHeadModel.from_pretrained(_CHECKPOINT)).to(device, dtype)
    encoded = [tokenizer.encode(prompt) for prompt in prompts or PROMPTS]
    room = model.config.n_positions - new_tokens
    if not all(0 < len(tokens) <= room for tokens in encoded):
        raise typer.BadParameter(f"expected each prompt to have 1 to {room} tokens")
    try:
        cache = model.new_cache(
            batch,
            dtype=torch.float8_e4m3fn if fp8 else dtype,
            is_paged=page_size > 0,
            page_size=page_size,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None

    jobs, began = [Job(tokens, new_tokens) for tokens in encoded], time.perf_counter()
    for job in generate(model, cache, jobs, chunk):
        print(repr(tokenizer.decode(job.prompt)), "->", repr(tokenizer.decode(job.answer)))
    if samples:
        print(f"Samples that share the keys of {tokenizer.decode(encoded[0])!r}:")
        forked = Job(encoded[0], new_tokens, temperature, samples)
        for job in generate(model, cache, [forked], chunk):
            print("  ->", repr(tokenizer.decode(job.answer)))
    print(f"{(len(jobs) + samples) * new_tokens} tokens in {time.perf_counter() - began:.1f} s")
    print(model.layers[0].last_decision.summary())


if __name__ == "__main__":
    typer.run(main)
