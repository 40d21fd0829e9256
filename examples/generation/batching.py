"""A running batch: each step decodes a token for every sequence, and reads some prompt tokens."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from attn_dispatch import InferenceParams
from examples.generation.model import GPT2


@dataclass(eq=False)
class Job:
    """A prompt and its answer so far. The job itself serves as its sequence id in the cache."""

    prompt: Sequence[int]
    new_tokens: int
    temperature: float = 0.0
    samples: int = 1
    """Once the prompt is read, the job forks into this many, which each have their own answer."""
    answer: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.prompt or self.new_tokens < 1 or self.samples < 1:
            raise ValueError(
                "expected at least one token in the prompt, one new one and one sample"
            )


def generate(
    model: GPT2, cache: InferenceParams, jobs: Sequence[Job], prompt_tokens_per_step: int = 256
) -> Iterator[Job]:
    """Yield each job and each of its forks as it finishes. Waiting jobs then take their places."""
    if any(job.samples > cache.max_batch_size for job in jobs):
        raise ValueError(f"expected at most {cache.max_batch_size} samples, which fill the batch")
    waiting, stepper = deque(jobs), Stepper(model, cache)
    unread: dict[Job, Sequence[int]] = {}
    while waiting or unread:
        # A job that is yet to fork holds a place for each of its samples.
        places = cache.max_batch_size - sum(1 if job.answer else job.samples for job in unread)
        while waiting and waiting[0].samples <= places:
            job = waiting.popleft()
            unread[job], places = job.prompt, places - job.samples
        step, room = {}, prompt_tokens_per_step
        for job, tokens in unread.items():
            step[job] = tokens if job.answer else tokens[:room]
            room -= 0 if job.answer else len(step[job])

        logits, rows = stepper.run(step), {}
        for row, job in enumerate(step):
            unread[job] = unread[job][len(step[job]) :]
            if not unread[job]:
                rows |= dict.fromkeys([job] if job.answer else fork(job, cache), row)
        successors = sample(logits[list(rows.values())], [job.temperature for job in rows])
        for job, successor in zip(rows, successors, strict=True):
            job.answer.append(successor)
            unread[job] = [successor]
            if len(job.answer) == job.new_tokens:
                del unread[job]  # left out of the next step, which frees its pages
                yield job


def fork(job: Job, cache: InferenceParams) -> list[Job]:
    """Return a job for each sample, this one first. They share the pages of the prompt."""
    children = [replace(job, samples=1, answer=[]) for _ in range(job.samples - 1)]
    for child in children:
        cache.fork(job, child)
    return [job, *children]


def sample(logits: Tensor, temperatures: list[float]) -> list[int]:
    """Draw a token for each row by the Gumbel-max trick, which at temperature 0 is greedy."""
    noise = torch.empty_like(logits, dtype=torch.float32).exponential_().clamp_(min=1e-30).log_()
    return (logits - noise * noise.new_tensor(temperatures)[:, None]).argmax(-1).tolist()


class Stepper:
    """A runner of steps. On a GPU, one CUDA graph serves all steps of one token per sequence."""

    def __init__(self, model: GPT2, cache: InferenceParams) -> None:
        self.model, self.cache, self.device = model, cache, model.tokens.weight.device
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs = torch.zeros(cache.max_batch_size, dtype=torch.long, device=self.device)

    @torch.no_grad()
    def run(self, step: dict[Job, Sequence[int]]) -> Tensor:
        """Run one step, and return the logits of the token that follows each job's last one."""
        self.cache.pre_step({job: len(tokens) for job, tokens in step.items()})
        tokens = torch.tensor([token for some in step.values() for token in some])
        if self.device.type == "cuda" and all(len(some) == 1 for some in step.values()):
            return self._replay(tokens)
        last = torch.tensor([*accumulate(map(len, step.values()))], device=self.device) - 1
        return self.model(tokens.to(self.device), self.cache, last)

    def _replay(self, tokens: Tensor) -> Tensor:
        self.inputs[: len(tokens)] = tokens
        if self.graph is None:
            self.model(self.inputs, self.cache, slice(None))  # compiles; a step may be repeated
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.model(self.inputs, self.cache, slice(None))
        self.graph.replay()
        return self.logits[: len(tokens)]
