"""Random serving schedules, and a batch of each step's tokens in any format."""

import random
from contextlib import suppress

import pytest
import torch
from hypothesis import strategies as st

from attn_dispatch import CacheFullError, InferenceParams

MAX_BATCH = 4
PAGE_SIZES = [2**power for power in range(9)]
cache_kinds = pytest.mark.parametrize("is_paged", [False, True], ids=["contiguous", "paged"])


@st.composite
def schedules(draw, longest_chunk, steps=6):
    """Steps as {sequence id: new tokens}. Sequences join, wait, change places and leave."""
    counts = st.one_of(st.just(1), st.integers(0, 4), st.integers(1, longest_chunk))
    schedule, running, joined = [], [], 0
    for _ in range(draw(st.integers(2, steps))):
        running = [name for name in running if draw(st.integers(0, 4))]
        for _ in range(draw(st.integers(not running, MAX_BATCH - len(running)))):
            running, joined = [*running, joined], joined + 1
        all_decode = draw(st.integers(0, 3)) == 0
        running = draw(st.permutations(running))
        schedule.append({name: 1 if all_decode else draw(counts) for name in running})
    return schedule


def lengths_of(schedule):
    names = {name for step in schedule for name in step}
    return {name: sum(step.get(name, 0) for step in schedule) for name in names}


def tight_cache(schedule, *heads_and_dtype, page_size=None, **options):
    """Just large enough, so that freed pages are soon taken again."""
    pages, lengths = 1, dict.fromkeys(lengths_of(schedule), 0)
    for step in schedule:
        lengths |= {name: lengths[name] + count for name, count in step.items()}
        pages = max(pages, sum(-(-lengths[name] // (page_size or 1)) for name in step))
    paging = {"is_paged": True, "page_size": page_size, "total_num_pages": pages}
    return InferenceParams(
        MAX_BATCH,
        max(*lengths.values(), 1),
        *heads_and_dtype,
        **options,
        **(paging if page_size else {}),
    )


def as_batch(chunks, qkv_format, spare):
    """Each sequence's [tokens, ...] in one tensor, with `spare` more tokens and rows of padding."""
    like = chunks[0]
    if qkv_format == "thd":
        return torch.cat([*chunks, like.new_full((spare, *like.shape[1:]), 7)])
    sizes = min(len(chunks) + spare, MAX_BATCH), max(*map(len, chunks), 1) + spare
    batch = like.new_full((*sizes, *like.shape[1:]), 7)
    for row, chunk in zip(batch, chunks, strict=False):
        row[: len(chunk)] = chunk
    return {"bshd": batch, "sbhd": batch.transpose(0, 1)}.get(qkv_format, batch.transpose(1, 2))


def run_schedule(schedule, cache, qkv_format, inputs, forward, spare=0):
    """`inputs` maps a sequence id to its whole tensors. Gives each sequence's whole output."""
    outputs = {name: [] for name in inputs}
    for step in schedule:
        cache.pre_step(step)
        ends = cache.sequences
        chunks = [
            [x[ends[name] - new : ends[name]] for x in inputs[name]] for name, new in step.items()
        ]
        for name, out in zip(step, run_step(chunks, qkv_format, forward, spare), strict=True):
            outputs[name].append(out)
    return {name: torch.cat(parts) for name, parts in outputs.items()}


def run_step(chunks, qkv_format, forward, spare=0):
    """`chunks` has each sequence's new inputs. Gives each sequence's new output."""
    out = forward(*(as_batch(some, qkv_format, spare) for some in zip(*chunks, strict=True)))
    counts = [len(inputs[0]) for inputs in chunks]
    if qkv_format == "thd":
        rows = out.split([*counts, spare])
    else:
        rows = out.transpose(0, 1) if qkv_format == "sbhd" else out
    return [row[:new].clone() for new, row in zip(counts, rows, strict=False)]


def serve_at_random(cache, seed, steps, longest_chunk):
    """Fork, rewind and begin steps of chunks, drafts, single tokens and waits, as far as they fit.

    After each `pre_step` this yields the step and each sequence's tokens. A token is a number that
    no other has, counted from 0, so sequences have the same tokens only if they are forks.
    """
    draw, tokens, names, made = random.Random(seed), {}, iter(range(10**6)), 0
    while steps:
        for _ in range(draw.choice([0, 1, 1, 3]) if tokens else 0):
            parent, child = draw.choice(list(tokens)), next(names)
            if draw.random() < 0.35:
                dropped = min(draw.choice([1, 2, 3, longest_chunk]), len(tokens[parent]))
                cache.rewind({parent: dropped})
                tokens[parent] = tokens[parent][: len(tokens[parent]) - dropped]
                continue
            with suppress(CacheFullError):
                cache.fork(parent, child)
                tokens[child] = tokens[parent]
        running = [name for name in tokens if draw.random() < 0.85]
        counts = [1] if draw.random() < 0.3 else [0, 1, 1, 2, 4, draw.randint(1, longest_chunk)]
        step = {name: draw.choice(counts) for name in draw.sample(running, len(running))}
        if not step or draw.random() < 0.15:
            step[next(names)] = draw.choice(
                [0, *[draw.randint(1, longest_chunk)] * 3, longest_chunk]
            )
        with suppress(CacheFullError):
            cache.pre_step(step)
            tokens = {name: tokens.get(name, []) for name in step}
            for name, new in step.items():
                tokens[name], made = [*tokens[name], *range(made, made + new)], made + new
            steps -= 1
            yield step, dict(tokens)
        assert cache.sequences == {name: len(held) for name, held in tokens.items()}
