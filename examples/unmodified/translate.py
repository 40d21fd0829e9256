"""Train a plain `nn.Transformer` to copy random sentences, whose sources are padded."""

import torch
from steps import parser, run
from torch import nn

VOCABULARY = 1000

flags = parser(__doc__, batch=16, length=1024, width=512, layers=6)


def make_step(args):
    with args.device:
        sizes = args.width, args.width // 64, args.layers, args.layers, 4 * args.width
        model = nn.Transformer(*sizes, batch_first=True)
        embed, head = nn.Embedding(VOCABULARY, args.width), nn.Linear(args.width, VOCABULARY)
        lengths = torch.linspace(args.length, args.length // 2, args.batch)
        padding = torch.arange(args.length) >= lengths[:, None]
    parts = nn.ModuleList([embed, model, head]).to(args.dtype)
    optimizer = torch.optim.AdamW(parts.parameters(), lr=1e-4, fused=True)
    causal = model.generate_square_subsequent_mask(args.length, args.device)

    def step():
        ids = torch.randint(VOCABULARY, padding.shape, device=args.device)
        states = model(
            embed(ids),
            embed(ids.roll(1, 1)),
            tgt_mask=causal,
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        loss = nn.functional.cross_entropy(head(states).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


if __name__ == "__main__":
    run(flags, make_step)
