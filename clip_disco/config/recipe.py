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


class RoutedTraining(Settings):
    weight: NonNegativeFloat = 0.0
    spread: NonNegativeFloat = 0.0


class TransferTraining(Settings):
    share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    epsilon: Annotated[Radius, Field(le=1)] = 4 / 255
    steps: PositiveInt = 3


class TrainSettings(Settings):
    objective: ObjectiveName = "svgd+"
    epochs: PositiveFloat = 1.0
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
    routed: RoutedTraining = RoutedTraining()
    transfer: TransferTraining = TransferTraining()


class RouterSettings(Settings):
    policy: Literal["subset", "gated"] = "subset"
    size: ParticleCount = 2
    replacement: bool = False
    spread: NonNegativeFloat | None = None
    clean_drop: Annotated[float, Field(gt=0, lt=1)] = 0.0075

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
        if isinstance(self.model, CnnModel) and (self.router.policy == "gated" or self.train.routed.weight):
            raise ValueError("router.policy=gated and train.routed mix adapters in one backbone; CNNs need `subset`")
        if self.train.transfer.share and not self.train.routed.weight:
            raise ValueError("train.transfer.share needs a train.routed.weight: only that loss sees transferred images")
        return self
