"""Sample from a PixArt diffusion transformer with random weights, on padded prompts."""

import math

import torch
from diffusers import PixArtTransformer2DModel
from steps import parser, run

PROMPT_TOKENS, PATCH, CHANNELS = 120, 2, 4

flags = parser(__doc__, batch=2, length=4096, width=1152, layers=14)


def make_step(args):
    side, heads = PATCH * math.isqrt(args.length), max(args.width // 72, 1)
    with args.device:
        model = PixArtTransformer2DModel(
            num_attention_heads=heads,
            attention_head_dim=72,
            cross_attention_dim=heads * 72,
            caption_channels=args.width,
            out_channels=CHANNELS,
            num_layers=args.layers,
            sample_size=side,
            use_additional_conditions=False,
        )
        latents = torch.randn(args.batch, CHANNELS, side, side, dtype=args.dtype)
        prompts = torch.randn(args.batch, PROMPT_TOKENS, args.width, dtype=args.dtype)
        mask = torch.arange(PROMPT_TOKENS) < torch.linspace(20, 80, args.batch)[:, None]
        timestep = torch.full((args.batch,), 500)
    model.to(args.device, args.dtype).eval()

    @torch.no_grad()
    def step():
        noise = model(latents, prompts, timestep, encoder_attention_mask=mask).sample
        return latents.sub_(noise, alpha=0.01).std()

    return step


if __name__ == "__main__":
    run(flags, make_step)
