"""The data and the recipe behind the sets in fixtures/format_2 to format_4."""

from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
TINY_RECIPE = "data: {source: data}\noutput_dir: set"  # silent on hardening, as all recipes then were
TINY_RUN = [
    "model={backbone: 'local-dir:backbone', particles: 3, lora: {rank: 1, last_blocks: 1}, head: {trainable: true}}",
    "data.source=data",
    "router={policy: gated, spread: 1.5}",
    "train={epochs: 2, batch_size: 12, lr: 0.05, precision: fp32, checkpoint_seconds: 0}",
]


def write_plain_colours(root, count=20):
    """As PPM files, whose bytes no version of an encoder changes."""
    for channel, name in enumerate(("red", "green", "blue")):
        (root / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixel = bytes(200 if place == channel else 3 * index for place in range(3))
            (root / name / f"{index}.ppm").write_bytes(b"P6 4 4 255\n" + 16 * pixel)
    return root
