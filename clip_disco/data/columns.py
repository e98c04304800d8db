"""Tell which columns of a table hold its images, its labels and its splits."""

import random
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from clip_disco.data.tables import IMAGE_NAMES, LABEL_NAMES, Table, plain
from clip_disco.data.walk import SPLIT_NAMES, is_image, split_named
from clip_disco.errors import DiscoError

NO_LABEL = {"", "-1", "NA", "N/A", "n/a", "#N/A", "#DIV/0!", "#REF!", "#VALUE!", "NaN", "nan", "NULL", "null"}
TRUE, FALSE = {"1", "1.0", "true", "yes", "y", "x"}, {"0", "0.0", "false", "no", "n", ""}
SPLIT_COLUMNS = ("split", "set", "partition")
SPLIT_FLAG = re.compile(rf"(?:is|in|for)?({'|'.join(SPLIT_NAMES)})(?:set|img|image)?")
SAMPLE_ROWS = 200


def choose(what: str, readings: Mapping[str, object]) -> DiscoError:
    """The refusal for several readings, each under the key that chooses it."""
    lines = [f"  {key}: {result}" for key, result in readings.items()]
    return DiscoError("\n".join([f"{what} Choose with one of these keys:", *lines]))


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two lists of labels differ in nothing but their words."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


class Columns:
    """A table's values by column. Each method takes out those that it has accounted for."""

    def __init__(self, table: Table) -> None:
        self.table, self.path = table, table.path
        # A column without a name is pandas' row number, or what a trailing comma leaves.
        places = {name: place for place, name in enumerate(table.header) if name}
        self.left = {name: [cells[place] for _, cells in table.lines] for name, place in places.items()}
        self.boolean = [
            n for n, cells in self.left.items() if any(cells) and set(map(str.lower, cells)) <= TRUE | FALSE
        ]

    def check_shape(self) -> None:
        header = self.table.header
        names = [plain(name) for name in header]
        if twice := [name for name in (*IMAGE_NAMES, *LABEL_NAMES, *SPLIT_COLUMNS) if names.count(name) > 1]:
            raise DiscoError(f"{self.path} has two columns named {twice[0]!r}")
        width = max(place for place, name in enumerate(header) if name) + 1
        for line, cells in self.table.lines:
            if any(cells[width:]):
                raise DiscoError(
                    f"{self.path}, line {line}: more values than columns. Put a value with a comma in quotes."
                )

    def named(self, chosen: str | None) -> list[str]:
        return [name for name in self.left if chosen and plain(name) == plain(chosen)]

    def images(self, chosen: str | None, exists: Callable[[str], bool]) -> list[str] | None:
        """None, if it is a table of something else."""
        rows = random.Random(0).sample(range(len(self.table.lines)), min(len(self.table.lines), SAMPLE_ROWS))
        samples = {name: [cells[row] for row in rows] for name, cells in self.left.items()}
        files = [name for name, cells in samples.items() if 2 * sum(map(is_image, cells)) >= len(rows)]
        usual = [name for name in files or samples if plain(name) in IMAGE_NAMES]
        if files:
            names = usual if len(usual) == 1 else [name for name in files if any(map(exists, samples[name]))] or files
        else:
            # Without a suffix, the numbers of any column could be names. Labels repeat, and hit only a few by chance.
            unique = [
                n for n, cells in samples.items() if 2 * len(set(cells)) > len(rows) and plain(n) not in LABEL_NAMES
            ]
            hits = {name: sum(map(exists, samples[name])) for name in dict.fromkeys((*usual, *unique))}
            names = [name for name in hits if 2 * hits[name] > (0 if name in usual else len(rows))]
            names = [name for name in names if 2 * hits[name] >= max(hits.values())]
            names = names or [name for name in usual if plain(name) != "id"][:1]
        if not (names := self.named(chosen) or names):
            return None
        if chosen and not self.named(chosen):
            raise DiscoError(f"data.image_column: {self.path} has no column {chosen!r}, only {self.table.header}")
        if len({tuple(cell.replace("\\", "/").rpartition("/")[2] for cell in self.left[name]) for name in names}) > 1:
            readings = {f"data.image_column={name}": f"{self.left[name][:3]} ..." for name in names}
            raise choose(f"Several columns of {self.path} could name the images.", readings)
        return max((self.left.pop(name) for name in names), key=lambda cells: len(cells[0]))

    def splits(self, chosen: str | None, label_column: str | None) -> list[str | None]:
        """Empty, if no column gives them."""
        if chosen == "none":
            return []
        if chosen and not self.named(chosen):
            raise DiscoError(f"data.split_column: {self.path} has no column {chosen!r}, only {self.table.header}")
        # Beside `bus` and `car`, a column `train` of ones and zeros is a class.
        taken = [*self.named(label_column), *self._one_hot(), *(n for n in self.left if plain(n) in LABEL_NAMES)]
        names = self.named(chosen) or [name for name in self.left if name not in taken]
        flags = {
            name: found[1] for name in names if name in self.boolean and (found := SPLIT_FLAG.fullmatch(plain(name)))
        }
        worded = [name for name in names if name not in flags and (chosen or plain(name) in SPLIT_COLUMNS)]
        # Under any other name, its values give the column away.
        worded = worded or [
            name for name in names if {""} < {"", *map(str.lower, self.left[name])} <= {"", *SPLIT_NAMES}
        ]
        if len(worded) > 1:
            readings = {f"data.split_column={name}": sorted(set(self.left[name]))[:5] for name in worded}
            raise choose(f"Several columns of {self.path} could give the splits.", readings)
        flagged = [SPLIT_NAMES[word] for word in flags.values()]
        marks, rest = self._marked(list(flags), flagged), "test" if "train" in flagged else "train"
        self.left = {name: cells for name, cells in self.left.items() if name not in flags}
        if not worded:
            return [marked[0] if marked else rest for marked in marks]
        cells = self.left.pop(worded[0])
        splits = {cell: split_named(cell) for cell in set(cells)}
        for (line, _), cell in zip(self.table.lines, cells, strict=True):
            if cell and not splits[cell]:
                raise DiscoError(
                    f"{self.path}, line {line}: the split {cell!r} should be train, validation or test. "
                    f"data.split_column=none passes over the column."
                )
        return [splits[cell] for cell in cells]

    def labels(self, chosen: str | None) -> dict[str, list[str]]:
        """The labels that each column, or group of columns, would give. It is empty for a mere list of images."""
        usual = self.named(chosen) if chosen else [n for word in LABEL_NAMES for n in self.left if plain(n) == word]
        if usual:
            rivals = [name for name in usual[1:] if not same_classes(self.left[usual[0]], self.left[name])]
            return {name: self.left[name] for name in (usual[0], *rivals)}
        # Row numbers, times and measurements differ in every row.
        rows = len(self.table.lines)
        readings = {
            n: cells
            for n, cells in self.left.items()
            if any(cells) and plain(n) != "id" and len(set(cells)) < max(rows, 10)
        }
        group = [name for name in self.boolean if name in self.left]
        if len(group) > 1:
            if self._one_hot() or set(readings) <= set(group):
                readings = {name: cells for name, cells in readings.items() if name not in group}
            readings["+".join(group)] = list(map("|".join, self._marked(group, group)))
        return {name: cells for name, cells in readings.items() if chosen in (None, name)}

    def _marked(self, names: list[str], words: list[str]) -> list[list[str]]:
        """For each row, the words of those columns that are true in it."""
        rows = zip(*(self.left[name] for name in names), strict=True)
        return [[word for word, cell in zip(words, row, strict=True) if cell.lower() in TRUE] for row in rows]

    def _one_hot(self) -> list[str]:
        """The columns that stand for one class each, if any."""
        group = [name for name in self.boolean if name in self.left]
        group = [name for name in group if plain(name) in SPLIT_NAMES or not SPLIT_FLAG.fullmatch(plain(name))]
        if len(group) < 2 or all(SPLIT_FLAG.fullmatch(plain(name)) for name in group):
            return []
        return group if all(len(marked) < 2 for marked in self._marked(group, group)) else []


def class_names(labels: set[str]) -> dict[str, str]:
    """Label -> class. Neither a slip of the keyboard nor a list of labels may become a class of its own."""
    # A column of whole numbers with one gap comes out of pandas as 1.0, 2.0, ...
    if all(re.fullmatch(r"\d+([.,]0+)?|\d(\.\d+)?[eE]\+0\d", label) for label in labels):
        numbers = {label: float(label.replace(",", ".")) for label in labels}
        if all(map(float.is_integer, numbers.values())) and not all(re.fullmatch("[0-9]+", label) for label in labels):
            return {label: str(int(number)) for label, number in numbers.items()}
    words = {label: re.split(r"[\s,;/+]+", label) for label in sorted(labels)}
    are_combined = len(labels) > len({word for found in words.values() for word in found})
    spellings: dict[str, str] = {}
    for label, found in words.items():
        own = [word in labels for word in found]
        joins_labels = len(own) > 1 and (all(own) or (any(own) and (are_combined or ";" in label)))
        if joins_labels or re.search(r"\||^\[.*,.*\]$", label):
            raise DiscoError(
                f"{label!r} looks like several labels, and an image can have only one. "
                f"If it is one class, join its words with _."
            )
        spelled = " ".join(unicodedata.normalize("NFKC", label).strip("\0").split())
        # Single letters keep their case, as in a set of handwritten characters.
        other = spellings.setdefault(spelled.casefold().rstrip(".") if len(spelled) > 1 else spelled, label)
        if other != label:
            raise DiscoError(f"The labels {other!r} and {label!r} look like one class: spell them alike, or apart")
    return {label: label for label in labels}
