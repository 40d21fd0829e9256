"""The generation example forks samples from a prompt that it reads once."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from examples.generation import batching
from examples.generation.batching import Job, generate
from examples.generation.model import GPT2
from tests.support.helpers import targets
from tests.support.schedules import cache_kinds


def random_gpt2(device):
    sizes = {"n_layer": 2, "n_embd": 128, "n_head": 2, "vocab_size": 99, "n_positions": 64}
    config = GPT2Config(**sizes, initializer_range=0.1, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).to(device).eval()


@targets(None)
@cache_kinds
@torch.no_grad()
def test_each_sample_is_drawn_from_the_logits_of_its_own_tokens(
    backend, device, is_paged, monkeypatch
):
    published, sample, drawn_from = random_gpt2(device), batching.sample, []

    def spy(logits, temperatures):
        drawn_from.append(logits)
        return sample(logits, temperatures)

    monkeypatch.setattr(batching, "sample", spy)
    model, prompt = GPT2(published), list(range(11))
    cache = model.new_cache(4, is_paged=is_paged, page_size=4)
    jobs = [Job([5, 6], 3), Job(prompt, 6, 1.0, samples=3), Job([7], 2, 1.0, samples=4)]
    done = list(generate(model, cache, jobs, 8))
    assert [len(job.answer) for job in done] == [3, 6, 6, 6, 2, 2, 2, 2]
    assert len({tuple(job.answer) for job in done[1:4]}) == 3
    seen = torch.cat(drawn_from)
    for job in done:
        tokens = torch.tensor([[*job.prompt, *job.answer[:-1]]], device=device)
        expected = published(tokens).logits[0, len(job.prompt) - 1 :]
        assert (expected[:, None] - seen).abs().amax(2).amin(1).max() < 1e-2


def test_more_samples_than_the_batch_holds_are_refused():
    model = GPT2(random_gpt2("cpu"))
    with pytest.raises(ValueError, match="at most 2 samples"):
        next(generate(model, model.new_cache(2), [Job([1], 1, samples=3)]))
