"""Class names -> words for a text prompt."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from clip_disco.errors import DiscoError

log = logging.getLogger(__name__)

SYNSET = re.compile(r"n\d{8}")
EMPTY_WORDS = {"class", "label", "category", "type", "group", "cluster", "grade", "id", "true", "false", "yes", "no"}
# open_clip calls these "missile" and "sunglasses", as it does two other classes, so one could never win.
DISTINCT_IMAGENET_WORDS = {"n04008634": "projectile", "n04355933": "sunglass"}


def imagenet_synsets_for(classes: Sequence[str]) -> list[str] | None:
    """The synsets, if `classes` are ImageNet-1k's WordNet lemmas, as on the Hub. Folders then match them."""
    if len(classes) != 1000 or classes[0] != "tench, Tinca tinca":
        return None
    from timm.data import ImageNetInfo  # slow to import

    info = ImageNetInfo()
    # Copies of the list tell its repeated lemmas apart in different ways, such as "crane2".
    agreeing = sum(name == lemma for name, lemma in zip(classes, info.label_descriptions(), strict=True))
    return list(info.label_names()) if agreeing >= 990 else None


def mean_nothing(classes: Sequence[str], descriptions: Mapping[str, str]) -> bool:
    """Whether most classes have no word of their own for a prompt, as with `7`, `c3`, `B` or `sku_1042`."""
    names = [name for name in classes if name not in descriptions and not SYNSET.fullmatch(name)]
    words = [frozenset(re.findall(r"[^\W\d_]{2,}", name.lower())) - EMPTY_WORDS for name in names]
    counts = Counter(words)
    return 2 * sum(not found or counts[found] > 1 for found in words) > len(classes)


def class_words(classes: Sequence[str], descriptions: Mapping[str, str]) -> list[str]:
    """What to call each class in a prompt: its description, its synset's words, or its name."""
    if unknown := sorted(set(descriptions) - set(classes)):
        raise DiscoError(f"model.head.descriptions: the data has no class {unknown[0]!r}")
    known = {**(_synset_words() if any(map(SYNSET.fullmatch, classes)) else {}), **descriptions}
    words = [known.get(name, name.replace("_", " ")) for name in classes]
    if repeated := [word for word, count in Counter(map(str.lower, words)).items() if count > 1]:
        log.warning(
            "Several classes share the prompt words %s, so only the first of each can be predicted. "
            "Set model.head.descriptions, or model.head.trainable=true.",
            repeated[:5],
        )
    return words


def _synset_words() -> dict[str, str]:
    from open_clip import IMAGENET_CLASSNAMES  # slow to import
    from timm.data import ImageNetInfo

    lemmas = ImageNetInfo("imagenet-21k-goog").label_descriptions(as_dict=True)
    words = {synset: lemma.split(",")[0] for synset, lemma in lemmas.items()}
    curated = dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))
    return words | curated | DISTINCT_IMAGENET_WORDS
