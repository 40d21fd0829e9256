"""Fine-tune a Llama with random weights on random, right-padded batches.

Like its neighbours, this script knows nothing of attn-dispatch. Try it with
`attn-dispatch run --compare examples/unmodified/finetune.py`.
"""

import torch
from steps import parser, run
from transformers import AutoModelForCausalLM, LlamaConfig

flags = parser(__doc__, batch=4, length=2048, width=2048, layers=8)
flags.add_argument("--attn-implementation", default="sdpa")
flags.add_argument("--no-padding", action="store_true")


def make_step(args):
    config = LlamaConfig(
        vocab_size=4 * args.width,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // 64,
        num_key_value_heads=max(args.width // 256, 1),
        use_cache=False,
    )
    with args.device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=args.dtype, attn_implementation=args.attn_implementation
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    shortest = args.length if args.no_padding else args.length // 2
    lengths = torch.linspace(args.length, shortest, args.batch, device=args.device)
    mask = torch.arange(args.length, device=args.device) < lengths[:, None]

    def step():
        ids = torch.randint(config.vocab_size, mask.shape, device=args.device)
        loss = model(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


if __name__ == "__main__":
    run(flags, make_step)
