"""The head that training starts from: zero-shot prompts, or the mean of each class."""

from collections.abc import Sequence
from typing import Any

import open_clip
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import normalize

from clip_disco.data.batches import Batches
from clip_disco.errors import DiscoError
from clip_disco.models.gates import fixed_gates
from clip_disco.models.head import Head
from clip_disco.models.identity import Backbone
from clip_disco.models.tower import Route

PROMPTS_PER_PASS = 256


@torch.no_grad()
def zero_shot_head(backbone: Backbone, words: Sequence[str], templates: Sequence[str], device: torch.device) -> Head:
    """Each class's row is the mean direction of its prompts."""
    prompts = [template.replace("{}", word) for word in words for template in templates]
    try:
        tokens = open_clip.get_tokenizer(backbone.name)(prompts)
    except (ImportError, OSError, RuntimeError) as error:
        raise DiscoError(
            f"Cannot load the tokenizer of {backbone.name}: {error}\nmodel.head.trainable=true needs none."
        ) from None
    clip = backbone.clip.to(device)
    embeddings = torch.cat([_encode_text(clip, part.to(device)) for part in tokens.split(PROMPTS_PER_PASS)])
    directions = F.normalize(embeddings, dim=-1).view(len(words), len(templates), -1).mean(1)
    return Head(F.normalize(directions, dim=-1), clip.logit_scale.exp().item())


def _encode_text(clip: Any, tokens: Tensor) -> Tensor:
    if type(clip) is not open_clip.CLIP or clip.text_pool_type != "argmax" or clip.attn_mask is None:
        return clip.encode_text(tokens)
    # A causal tower that pools at the end token never reads the padding, which is most of its 77 places.
    length = int(tokens.argmax(-1).max()) + 1
    shortened = {
        "positional_embedding": clip.positional_embedding[:length],
        "attn_mask": clip.attn_mask[:length, :length],
    }
    outputs = torch.func.functional_call(clip, shortened, kwargs={"text": tokens[:, :length]})
    return outputs["text_features"] if isinstance(outputs, dict) else outputs[1]


@torch.no_grad()
def class_mean_head(backbone: Backbone, examples: Batches, classes: int) -> Head:
    """A trainable head that starts as the nearest-class-mean classifier."""
    tower = backbone.tower.to(examples.device)
    mean, std = list(backbone.identity.mean), list(backbone.identity.std)
    sums = torch.zeros((), device=examples.device)
    for images, labels in examples:
        no_adapters = Route({}, fixed_gates(images.new_zeros(1, len(images), 0)))
        embeddings = F.normalize(tower(normalize(images, mean, std), no_adapters)[0], dim=-1)
        sums = sums + F.one_hot(labels, classes).T.float() @ embeddings
    # CLIP's scale of 100, split in two so that the adapters' learning rate also suits the head.
    return Head(10 * F.normalize(sums, dim=-1), scale=10.0, trainable=True)
