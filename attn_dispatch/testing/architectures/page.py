"""Writing verdicts as the Markdown page docs/architectures.md."""

from collections import Counter
from collections.abc import Mapping

import torch
import transformers

from attn_dispatch.testing.architectures.configs import HEADS, WINDOW
from attn_dispatch.testing.architectures.feeding import TOKENS
from attn_dispatch.testing.architectures.verdicts import TOLERANCE, Result, Verdict, model_classes

_MEANINGS = {
    Verdict.MATCHES: "Our attention ran, and the outputs equal eager attention's. Layers that a "
    "warning names keep their own code.",
    Verdict.REFUSED: "Building or running the model raises an error that gives the reason.",
    Verdict.OWN: 'The model runs as it does with `"eager"`, and never calls us.',
    Verdict.NONE: "The model never calls us, and none of its layers is named as attention.",
    Verdict.DIFFERS: "The outputs are wrong, or the error is no clear refusal. That is a bug.",
    Verdict.UNCHECKED: "The generator could not build, feed or judge a tiny model. That says "
    "nothing for or against the real one.",
}
_PAGE = """\
# transformers architectures

This page tells what `attn_implementation="attn_dispatch"` does to each model type that has an auto
class in transformers. Search it for the `model_type` in your model's `config.json`. The
[migration guide](migration.md#other-models) tells what to use for a model that is not served.

| Verdict | Types | Meaning |
| --- | ---: | --- |
{counts}

A refusal of `indices` means that the model leaves a sparse choice of keys to the attention
function. BLOOM is served by `swap_bloom_attention` instead. If a multimodal type is not checked,
look for a type of its text model, such as `gemma3n_text`.

## Method

The table was generated with transformers {transformers} and torch {torch}, on a CPU in float32.
It checks what a model hands to attention in a forward pass, and not gradients or the GPU's kernels.

Each type's default configuration is shrunk, usually to a few layers of {heads} heads, and the model
gets seeded random weights. Text has {tokens} tokens, and a sliding window is cut to {window}.
The model runs with `"eager"` and with `"attn_dispatch"` on each of the listed inputs:

- Text, images, video and audio are fed together, or "alone" to the tower of a multimodal model.
- Padding shortens one of two rows. The outputs of left padding itself are not compared.
- With a cache, the last token runs alone after the others.

A type matches if no output is off by more than {tolerance:g} of its largest value, our attention
function was called, and a run with a wrong scale fails the same comparison. A part that the inputs
do not reach, or an option that the default configuration leaves off, is not checked.

With transformers 5.17, `moshi` differs, because its eager attention is not causal unless it is
given a mask. Ours is causal, as `"sdpa"` is.

To check some types with your own version of transformers, or to write this page, run:

```sh
python -m attn_dispatch.testing.architectures llama whisper
python -m attn_dispatch.testing.architectures --output docs/architectures.md
```

## Model types

| Model type | Class | Verdict | Inputs | Notes |
| --- | --- | --- | --- | --- |
{rows}
"""


def markdown(results: Mapping[str, Result]) -> str:
    counts = Counter(x.verdict for x in results.values())
    rows = (
        f"| `{name}` | {model_classes()[name]} | {x.verdict} | {x.inputs} | {x.note} |"
        for name, x in results.items()
    )
    return _PAGE.format(
        counts="\n".join(f"| {x} | {counts[x]} | {_MEANINGS[x]} |" for x in Verdict),
        rows="\n".join(rows),
        transformers=transformers.__version__,
        torch=torch.__version__.split("+")[0],
        heads=HEADS,
        tokens=TOKENS,
        window=WINDOW,
        tolerance=TOLERANCE,
    )
