"""The training recipe. docs/recipes.md describes each key."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from clip_disco.config.reading import OneOrMore, Radius, Seed, Settings, as_list
from clip_disco.errors import DiscoError

Precision = Literal["fp32", "bf16"]
Target = Literal["c_fc", "c_proj", "q", "k", "v", "out"]
Network = Literal["mnist-cnn", "vgg16", "resnet18"]
ObjectiveName = Literal["svgd+", "svgd", "ensemble", "divdis", "divreg", "adp"]
Text = Annotated[str, Field(min_length=1)]
ParticleCount = Annotated[int, Field(ge=1, le=1024)]
Share = Annotated[float, Field(ge=0, lt=1)]

USUAL_PASSES = 3
HARDENED_REPULSION = 0.25  # the usual 1 costs hardened adapters accuracy, and adds no robustness
RETIRED = ("transfer", "routed")  # sections of `train` in sets of formats 1 to 3
OWN_LOSS = ("divdis", "divreg", "adp")  # they compare all particles on each image, which a routed pass cannot


def _has_placeholder(template: str) -> str:
    if "{}" not in template:
        raise ValueError("a template needs {} where the class name goes")
    return template


def _is_encoding(name: str) -> str:
    try:
        b"text".decode(name, "ignore")
    except LookupError:
        raise ValueError("should be an encoding such as utf-8, cp1250 or shift_jis") from None
    return name


class ReadingSettings(Settings):
    """The keys that choose among the ways to read a source."""

    subset: Text | None = None
    revision: Text | None = None
    labels: Text | None = None
    class_level: PositiveInt | None = None
    image_column: Text | None = None
    label_column: Text | None = None
    split_column: Text | None = None
    encoding: Annotated[Text, AfterValidator(_is_encoding)] | None = None


class SourceSettings(ReadingSettings):
    source: Text


class AugmentSettings(Settings):
    flip: bool = False
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    zoom: Annotated[float, Field(ge=0, le=0.5)] = 0.0


class DataSettings(SourceSettings):
    validation_share: Share = 0.1
    test_share: Share = 0.1
    unlabelled: Text | None = None
    bits: Annotated[int, Field(ge=8, le=16)] | None = None
    train_images: PositiveInt | None = None
    validation_images: NonNegativeInt | None = 5000
    test_images: NonNegativeInt | None = None
    augment: AugmentSettings = AugmentSettings()
    balance: bool = False
    workers: Annotated[int, Field(ge=0, le=256)] | None = None

    @model_validator(mode="after")
    def _leaves_training_images(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share must add up to less than 1")
        return self


class DataPreview(Settings):
    """The options of the `data` command."""

    data: DataSettings
    output_dir: Text = "."


class LoraSettings(Settings):
    rank: Annotated[int, Field(ge=1, le=1024)] = 4
    alpha: PositiveFloat = 16.0
    targets: OneOrMore[Target] = Field(default=["c_fc", "c_proj"])
    last_blocks: PositiveInt | None = None


class HeadSettings(Settings):
    trainable: bool | None = None  # unset, the class names decide
    templates: OneOrMore[Annotated[str, AfterValidator(_has_placeholder)]] = Field(default=["a photo of a {}."])
    descriptions: dict[str, Text] = Field(default={})


class AdapterModel(Settings):
    backbone: Text = "ViT-B-32-quickgelu"
    pretrained: Text | None = "openai"
    preprocess_as: Text | None = None
    particles: ParticleCount = 5
    lora: LoraSettings = LoraSettings()
    head: HeadSettings = HeadSettings()


class CnnModel(Settings):
    backbone: Network
    particles: ParticleCount = 10
    image_size: Annotated[int, Field(ge=8, le=1024)] = 32
    greyscale: bool = False

    @model_validator(mode="after")
    def _survives_pooling(self) -> Self:
        smallest = {"mnist-cnn": 16, "vgg16": 32, "resnet18": 16}[self.backbone]
        if self.image_size < smallest:
            raise ValueError(f"{self.backbone} needs model.image_size of at least {smallest}")
        return self


def _model_kind(model: Any) -> str:
    backbone = model.get("backbone") if isinstance(model, dict) else getattr(model, "backbone", None)
    return "<cnn>" if backbone in get_args(Network) else "<adapters>"


ModelSettings = Annotated[
    Annotated[AdapterModel, Tag("<adapters>")] | Annotated[CnnModel, Tag("<cnn>")], Discriminator(_model_kind)
]


class SvgdSettings(Settings):
    repulsion: NonNegativeFloat = 1.0
    mix_gradients: bool = False
    sample_loss: Literal["mean", "sampled"] = "mean"


class DivDisSettings(Settings):
    weight: NonNegativeFloat = 1.0


class DivRegSettings(Settings):
    weight: NonNegativeFloat = 1.0


class AdpSettings(Settings):
    alpha: NonNegativeFloat = 2.0
    beta: NonNegativeFloat = 0.5


class HardeningSettings(Settings):
    passes: Annotated[int, Field(ge=0, le=32)] | None = None  # unset, the model and the objective decide
    norm: Literal["linf", "l2"] = "linf"
    epsilon: Radius = 0.05
    fine_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    lr: PositiveFloat = 7e-4
    anchor: NonNegativeFloat = 3.0

    @model_validator(mode="after")
    def _in_pixel_units(self) -> Self:
        if self.norm == "linf" and self.epsilon > 1:
            raise ValueError(f"epsilon is in [0, 1] pixel units, got {self.epsilon:g}; is it {self.epsilon:g}/255?")
        return self


class TrainSettings(Settings):
    objective: ObjectiveName = "svgd+"
    epochs: PositiveFloat | None = None
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 32
    accumulation: PositiveInt = 1
    lr: PositiveFloat = 5e-4
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    weight_decay: NonNegativeFloat = 0.1
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    validate_every: PositiveInt | None = None
    checkpoint_seconds: NonNegativeFloat = 60.0
    log_with: Annotated[list[Text], BeforeValidator(as_list)] = Field(default=[])
    svgd: SvgdSettings = SvgdSettings()
    divdis: DivDisSettings = DivDisSettings()
    divreg: DivRegSettings = DivRegSettings()
    adp: AdpSettings = AdpSettings()
    hardening: HardeningSettings = HardeningSettings()

    @model_validator(mode="before")
    @classmethod
    def _name_what_replaced(cls, values: Any) -> Any:
        if isinstance(values, dict) and (found := [key for key in RETIRED if key in values]):
            raise ValueError(f"train.{found[0]} is replaced by train.hardening, which is on by default. Remove it.")
        return values

    @property
    def uses_svgd(self) -> bool:
        return self.objective in ("svgd+", "svgd")


class ViewSettings(Settings):
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    zoom: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    mirror: bool | None = None  # unset, as data.augment.flip
    noise: Annotated[float, Field(ge=0, le=1)] = 0.0


class RouterSettings(Settings):
    policy: Literal["auto", "subset", "gated"] = "auto"
    size: ParticleCount = 2
    replacement: bool = False
    spread: NonNegativeFloat | None = None
    views: ViewSettings | None = ViewSettings()
    clean_drop: Annotated[float, Field(gt=0, lt=1)] = 0.0075
    strength: Annotated[float, Field(ge=0, le=1)] | None = None  # unset, the highest that `clean_drop` pays for

    def check_fits(self, particles: int) -> None:
        if self.size > particles and not self.replacement:
            raise DiscoError(f"router.size is {self.size}, but model.particles is only {particles}")


class Recipe(Settings):
    output_dir: Text
    overwrite: bool = False
    seed: Seed = 0
    init_from: Text | None = None
    data: DataSettings
    model: ModelSettings = AdapterModel()
    train: TrainSettings = TrainSettings()
    router: RouterSettings = RouterSettings()

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        # `model.particles=1` alone turns any recipe into its single-model baseline.
        if self.model.particles > 1:
            self.router.check_fits(self.model.particles)
        if self.train.accumulation > self.train.batch_size:
            raise ValueError("train.accumulation splits a batch, so it cannot exceed train.batch_size")
        if isinstance(self.model, CnnModel) and self.router.policy == "gated":
            raise ValueError("router.policy=gated mixes adapters in one backbone; CNNs need `subset`")
        if self.hardens_adapters and self.train.objective in OWN_LOSS:
            raise ValueError(f"train.objective={self.train.objective} cannot harden adapters: leave out the passes")
        if self.data.unlabelled and not self.hardens_adapters:
            raise ValueError("data.unlabelled is used only to harden adapters, which this recipe does not do")
        return self

    @property
    def passes(self) -> int:
        """How often each batch is attacked and trained on."""
        if (given := self.train.hardening.passes) is not None:
            return given
        is_usual = isinstance(self.model, AdapterModel) and self.train.objective not in OWN_LOSS
        return USUAL_PASSES if is_usual and self.model.particles > 1 else 0

    @property
    def hardens_adapters(self) -> bool:
        return isinstance(self.model, AdapterModel) and self.passes > 0

    def settled(self) -> Self:
        """With the keys that depend on others filled in, as a set stores them."""
        router, views = self.router, self.router.views
        if self.model.particles == 1 and not self.passes and "views" not in router.model_fields_set:
            views = None
        if views and views.mirror is None:
            views = views.model_copy(update={"mirror": self.data.augment.flip})
        # Only hardening trains adapters in a blend. Blending others can cost several points.
        policy = router.policy if router.policy != "auto" else "gated" if self.hardens_adapters else "subset"
        keys: dict[str, Any] = {"train.hardening.passes": self.passes, "router.policy": policy, "router.views": views}
        if self.hardens_adapters and "repulsion" not in self.train.svgd.model_fields_set:
            keys["train.svgd.repulsion"] = HARDENED_REPULSION
        return self.changed(keys)
