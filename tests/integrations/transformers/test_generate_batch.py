"""transformers' continuous batching gives on us what its `generate` gives with eager attention."""

import copy
from dataclasses import fields

import pytest
import torch
import transformers as hf
from transformers.generation.continuous_batching import cache, input_outputs, model_runner

from attn_dispatch.integrations import invariance
from attn_dispatch.integrations.transformers import inputs, paged_cache
from tests.support.helpers import on_gpus, targets
from tests.support.small_models import VOCABULARY, twins

PAGE, NEW_TOKENS, LAYERS = 4, 7, 2
_FIELDS = {field.name for field in fields(hf.ContinuousBatchingConfig)}
UPDATES_IN_LAYERS = "page_size" in _FIELDS


def random_prompts(lengths=(3, 21, 1, 9, 14), prefix=0):
    shared = torch.randint(3, VOCABULARY, (prefix,)).tolist()
    return [shared + torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]


def generate_batch(model, prompts, page=PAGE, **changes):
    """Steps are so short that prompts come in chunks, beside other sequences' decoding."""
    options = {
        "page_size" if UPDATES_IN_LAYERS else "block_size": page,
        "num_blocks": 128,
        "max_batch_tokens": 12,
        "max_requests_per_batch": 4,
        "return_logprobs": True,
    }
    results = model.generate_batch(
        prompts,
        hf.GenerationConfig(do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=-1),
        hf.ContinuousBatchingConfig(**options | changes),
    )
    return list(results.values())


def logprobs_of(model, prompt, tokens):
    ids = torch.tensor([prompt + tokens], device=model.device)
    with torch.no_grad():
        logits = model(ids).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(1)[range(len(tokens)), tokens].cpu()


def assert_as_eager(models, prompts, **options):
    ours, eager = models
    for prompt, result in zip(prompts, generate_batch(ours, prompts, **options), strict=True):
        assert result.error is None
        ids = torch.tensor([prompt], device=eager.device)
        right = eager.generate(ids, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)
        assert result.generated_tokens == right[0, len(prompt) :].tolist()
        expected = logprobs_of(eager, prompt, result.generated_tokens)
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=5e-4, rtol=0)


@pytest.fixture
def steps(monkeypatch):
    """Whether each step that ran in Python came with a block table."""
    tables, run = [], model_runner.ModelRunner._forward_process_and_sample

    def noted(runner, model, batch, *rest):
        tables.append(batch["block_table"] is not None)
        run(runner, model, batch, *rest)

    monkeypatch.setattr(model_runner.ModelRunner, "_forward_process_and_sample", noted)
    return tables


@pytest.fixture
def _padded(monkeypatch):
    """Steps are padded as they are for CUDA graphs."""
    create = model_runner.ModelRunner.__init__

    def padding(runner, *arguments, **options):
        create(runner, *arguments, **options)
        runner.pad_inputs = True

    monkeypatch.setattr(model_runner.ModelRunner, "__init__", padding)


@targets(None)
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_mixed_steps(backend, device, name, calls, steps):
    assert_as_eager(twins(name, device), random_prompts())
    # Newer versions first run the model once, to learn the shapes that it caches.
    of_steps = calls[LAYERS * UPDATES_IN_LAYERS :]
    assert len(of_steps) == LAYERS * len(steps)
    assert all(call.params.qkv_format == "thd" and call.hidden is None for call in of_steps)
    assert any(call.page_table is not None for call in of_steps)
    assert any(steps) == (name == "llama")


@targets(None)
@pytest.mark.usefixtures("_padded")
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_padded_steps(backend, device, name, ran):
    prompts = random_prompts((3, 21, 9))
    assert_as_eager(twins(name, device), prompts, q_padding_interval_size=5, use_cuda_graph=False)
    assert ran


@targets(None)
@pytest.mark.parametrize("max_blocks_per_request", [0, None])
def test_a_shared_prefix_is_read_in_place(backend, device, max_blocks_per_request, monkeypatch):
    pools_of_layer, pools, prefixes = paged_cache.pools_of_layer, [], []
    search = cache.PagedAttentionCache.search_prefix_match
    monkeypatch.setattr(
        cache.PagedAttentionCache,
        "search_prefix_match",
        lambda *x: prefixes.append(search(*x)) or prefixes[-1],
    )
    monkeypatch.setattr(
        paged_cache, "pools_of_layer", lambda *x: pools.append(pools_of_layer(*x)) or pools[-1]
    )
    monkeypatch.setattr(torch, "index_select", None)  # With this, transformers gathers its copy.
    prompts = random_prompts((2, 5, 1, 3), prefix=13)
    assert_as_eager(twins("llama", device), prompts, max_blocks_per_request=max_blocks_per_request)
    assert max(prefixes) == 12
    assert len({k.data_ptr() for k, _ in pools}) == LAYERS


def test_no_step_reads_its_positions_on_the_host(steps, monkeypatch):
    is_readable, read = inputs._is_readable, []
    monkeypatch.setattr(
        inputs, "_is_readable", lambda *x: read.append(len(steps)) or is_readable(*x)
    )
    assert_as_eager(twins("llama"), random_prompts())
    assert steps
    assert not any(read)


@pytest.mark.filterwarnings("ignore:The `paged:FutureWarning")
def test_the_paged_name_is_ours_and_the_model_stays_usable(ran):
    _, eager = twins("llama")
    config = copy.deepcopy(eager.config)
    ours = hf.AutoModelForCausalLM.from_config(config, attn_implementation="paged|attn_dispatch")
    ours.load_state_dict(eager.state_dict())
    assert_as_eager((ours.eval(), eager), random_prompts())
    assert ours.config._attn_implementation == "attn_dispatch"
    ran.clear()
    torch.testing.assert_close(*(logprobs_of(x, [5, 6, 7], [8, 9]) for x in (ours, eager)))
    assert len(ran) == LAYERS


def test_other_attention_is_left_alone(ran):
    _, eager = twins("llama")
    assert_as_eager((eager, eager), random_prompts())
    assert not ran


def test_no_unused_slot_holds_nan(monkeypatch, calls):
    empty = torch.empty

    def poisoned(*arguments, **options):
        tensor = empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    models = twins("llama")
    monkeypatch.setattr(torch, "empty", poisoned)
    generate_batch(models[0], random_prompts())
    assert calls[-1].page_table is not None
    assert calls[-1].v.isfinite().all()


def test_compiled_steps(graphs, ran):
    config = hf.CompileConfig(backend="aot_eager", mode=None, fullgraph=not UPDATES_IN_LAYERS)
    options = {"varlen_compile_config": config, "decode_compile_config": config}
    assert_as_eager(twins("llama", num_hidden_layers=1), random_prompts((3, 14)), **options)
    assert graphs()
    assert ran


def assert_refused(model, words, caplog):
    """transformers logs the error of its generation thread, and returns."""
    results = generate_batch(model, random_prompts())
    assert not any(result.generated_tokens for result in results)
    assert words in str(results) + caplog.text


def test_a_model_that_reads_its_mask_is_refused(caplog):
    assert_refused(twins("doge")[0], "generate_batch cannot use", caplog)


def test_a_model_that_splits_its_cached_values_is_refused(caplog):
    config = hf.DiffLlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=4,
    )
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="attn_dispatch")
    assert_refused(model, "this model attends", caplog)


def test_a_sliding_window_is_refused_under_batch_invariance(monkeypatch, caplog):
    monkeypatch.setattr(invariance, "is_batch_invariant", lambda: True)
    assert_refused(twins("mistral")[0], "keys that left a sliding window", caplog)


@on_gpus(None)
def test_a_step_waits_for_its_inputs(backend, device, monkeypatch, ran):
    compute = model_runner.ModelRunner.compute_batch

    def with_late_inputs(runner, model, batch):
        tokens = batch["input_ids"].clone()
        batch["input_ids"].zero_()
        torch.cuda._sleep(10**8)
        batch["input_ids"].copy_(tokens)
        compute(runner, model, batch)

    monkeypatch.setattr(model_runner.ModelRunner, "compute_batch", with_late_inputs)
    assert_as_eager(twins("llama", device), random_prompts((3, 9)), use_cuda_graph=False)
    assert ran


@on_gpus(None)
@pytest.mark.usefixtures("_padded")
def test_asynchronous_inputs_wait_until_their_buffers_are_reset(backend, device, monkeypatch, ran):
    reset, delays = input_outputs.ContinuousBatchingAsyncIOs.reset, []

    def late_reset(ios):
        delays.append(torch.cuda._sleep(10**9))
        reset(ios)

    monkeypatch.setattr(input_outputs.ContinuousBatchingAsyncIOs, "reset", late_reset)
    options = {"use_cuda_graph": False, "use_async_batching": True}
    assert_as_eager(twins("llama", device), random_prompts((3, 9)), **options)
    assert delays
    assert ran


@on_gpus(None)
@pytest.mark.parametrize(("name", "is_async"), [("llama", True), ("gemma2", False)])
def test_cuda_graphs_in_bf16(backend, device, name, is_async, ran, steps):
    """Rounding may change a token, so each is held to the fp32 model's probability of it."""
    ours, eager = twins(name, device, head_dim=64)
    prompts = random_prompts((3, 70, 1, 19, 40))
    options = {"use_cuda_graph": True, "use_async_batching": is_async, "max_batch_tokens": 32}
    replay, replays = torch.cuda.CUDAGraph.replay, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
        results = generate_batch(ours.bfloat16(), prompts, page=16, **options)
    assert ran
    assert replays
    plain, errors, allowed = copy.deepcopy(eager).bfloat16(), [], []
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.generated_tokens) == NEW_TOKENS, result.error
        right, rival = (logprobs_of(x, prompt, result.generated_tokens) for x in (eager, plain))
        errors.append((torch.tensor(result.logprobs) - right).abs().max())
        allowed.append((rival - right).abs().max())
    assert max(errors) <= 3 * max(allowed)
