"""What the names of folders say: which are splits, which only group files, and which can be classes."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from clip_disco.data.walk import SPLIT_NAMES, Parts, composed, split_named, words
from clip_disco.errors import DiscoError

FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "seg", "v"}
BATCH = re.compile(r"(batch|chunk|shard|upload)[ _-]*\d+|images|unlabell?ed|unsorted", re.IGNORECASE)
# These are batches or wrappers only where all the folders beside them are too: `photo` may be a class.
GROUPING = re.compile(
    r"((batch|chunk|shard|upload|part|set|fold|folder|session|day|image|img|photo|picture|file|data|dataset)s?"
    r"|unknown|unlabell?ed|unsorted)[ _-]*\(?\d*\)?|(19|20)\d\d[_.-]\d\d([_.-]\d\d)?|\d{3}(canon|nikon|apple|media)",
    re.IGNORECASE,
)


@dataclass
class Layout:
    """Each mapping is by folder, and leaves out those of which it knows nothing."""

    splits: dict[Parts, str] = field(default_factory=dict)
    readings: dict[int, dict[Parts, str]] = field(default_factory=dict)  # the classes, for each `data.class_level`
    doubts: list[str] = field(default_factory=list)  # why the folders cannot be taken for classes unasked

    @cached_property
    def has_classes(self) -> bool:
        return any(len(set(classes.values())) > 1 for classes in self.readings.values())

    def is_class(self, folder: Parts) -> bool:
        """Whether its images, or those in its `images`, are of the class that it names."""
        own = (classes.get(at) for classes in self.readings.values() for at in (folder, (*folder, "images")))
        return self.has_classes and folder[-1] in own


def read_layout(images: dict[Parts, list[str]], class_level: int | None) -> Layout:
    children: dict[Parts, set[str]] = defaultdict(set)
    for folder in images:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    splits: dict[Parts, str | None] = {}
    layout, named = Layout(), set()
    for parent, names in children.items():
        if found := _split_folders(parent, names, children, None if class_level else layout.doubts):
            splits |= {(*parent, name): split for name, split in found.items()}
        if (
            len(found) < len(names)
            and len(names) > 1
            and not all(_only_groups((*parent, name), children, images) for name in names)
        ):
            named |= {(*parent, name) for name in names}
            layout.doubts += [
                f"{_shown(*parent, name)} does not look like a class" for name in names if BATCH.fullmatch(name)
            ]
    known = {folder[-1] for folder in named}

    levels: dict[Parts, dict[int, str]] = {}  # the names on the way to each folder that may be its class
    for folder in images:
        path = [folder[: depth + 1] for depth in range(len(folder))]
        above = [splits[step] for step in path if step in splits]
        if None in above:
            continue  # beside the splits, and in none of them
        if above:
            layout.splits[folder] = str(above[-1])
        steps = dict(enumerate((step for step in path if step not in splits), 1))
        if class_level:
            chosen = [class_level] if class_level in steps else []
        else:
            chosen = [level for level, step in steps.items() if step in named or step[-1] in known]
            chosen = chosen or _lone_class(folder, steps, children, images)
        if chosen:
            levels[folder] = {level: composed(steps[level][-1]) for level in chosen}

    ranked = {folder: list(dict.fromkeys(names.values())) for folder, names in levels.items()}
    for rank in range(min(map(len, ranked.values()), default=0)):
        level = next(level for level, name in levels[min(ranked)].items() if name == ranked[min(ranked)][rank])
        layout.readings[level] = {folder: names[rank] for folder, names in ranked.items()}
    classes = {names[0] for names in ranked.values()}
    nested = (folder for folder, names in ranked.items() if classes.intersection(names[1:]))
    layout.doubts += [f"{_shown(*folder)} is a class inside another" for folder in nested]
    return layout


def _split_folders(
    parent: Parts, names: set[str], children: dict[Parts, set[str]], doubts: list[str] | None
) -> dict[str, str | None]:
    """Those of the folders in `parent` that are splits, and None for any that lie unused beside them.

    Folders that might be classes are taken for splits with a word in `doubts`, or without that list for classes.
    """
    spoken = {name: split for name in sorted(names) if (split := split_named(name))}
    exact = {name: split for name, split in spoken.items() if name.lower() in SPLIT_NAMES}
    # `cats_train` beside `cats_test` is a split, and so is `train_images`, but `steam_train` is a class.
    rest = {name: frozenset(words(name)).difference(FILLERS, SPLIT_NAMES) for name in spoken}
    kinds = Counter(remainder for remainder, _ in {(rest[name], split) for name, split in spoken.items()})
    sure = {name: split for name, split in spoken.items() if not rest[name] or kinds[rest[name]] > 1}
    if len(set(exact.values())) > 1:
        sure = exact | {name: split for name, split in sure.items() if split not in exact.values()}
    if len(set(sure.values())) > 1:
        for name, split in sure.items():
            if (first := next(other for other in sure if sure[other] == split)) != name:
                raise DiscoError(f"{_shown(*parent, first)} and {name!r} both name the {split} split: keep one")
        return {name: sure.get(name) for name in names}
    outer = set(map(split_named, parent)) - {None}
    if len(names) == 1:
        # In `test/train` and `t/train`, the second is the vehicle. `my_test_data/cat` has only a wrapper.
        return {} if parent[-1:] == ("t",) or outer - {*sure.values()} else {**sure} if outer else {**exact}
    if outer or len(spoken) < len(names) or len(set(spoken.values())) < 2:
        spoken = {name: split for name, split in sure.items() if split != "train" or (*parent, name) in children}
    if doubts is None or not spoken:
        return {}
    beside = min(names - {min(spoken)})
    doubts.append(f"{_shown(*parent, min(spoken))} looks like a split, but {beside!r} beside it does not")
    return {**spoken}


def _only_groups(folder: Parts, children: dict[Parts, set[str]], images: dict[Parts, list[str]]) -> bool:
    """Whether it is a batch, a wrapper, or the first letter of the words inside it."""
    name, inside = folder[-1].lower(), children.get(folder) or images[folder]
    is_initial = len(name) == 1 and all(word[0].lower() == name and word[1:2].isalpha() for word in inside)
    return is_initial or bool(GROUPING.fullmatch(name))


def _lone_class(
    folder: Parts, steps: dict[int, Parts], children: dict[Parts, set[str]], images: dict[Parts, list[str]]
) -> list[int]:
    """The level of a class that has no other beside it, as in a small validation split."""
    if folder in children:
        return []
    # A wrapper leads to several folders, and a lone class only to this one.
    lone = [
        level
        for level, step in steps.items()
        if all(len(children[folder[:n]]) == 1 for n in range(len(step), len(folder)))
    ]
    below_splits = [level for level in lone if not any(map(split_named, folder[len(steps[level]) :]))]
    return [level for level in below_splits if not _only_groups(steps[level], children, images)][-1:]


def _shown(*parts: str) -> str:
    return repr("/".join(parts))
