"""What a set records about its backbone, in place of the weights."""

from clip_disco.config.reading import Settings
from clip_disco.errors import DiscoError


class BackboneIdentity(Settings):
    weights: str  # SHA-256 over the image tower's parameters
    activation: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    tower_parameters: int
    checkpoint_parameters: int

    def check_same(self, found: "BackboneIdentity") -> None:
        if found.activation != self.activation:
            raise DiscoError(
                f"The set was trained with the activation {self.activation}, but this backbone has {found.activation}"
            )
        if found.weights != self.weights:
            raise DiscoError(
                f"The set was trained on a backbone with the fingerprint {self.weights[:12]}, "
                f"but this backbone's weights have {found.weights[:12]}"
            )
