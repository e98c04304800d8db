# imagenet_clip.yaml for those who can spare more time and accuracy: it trains about four times as long, against
# stronger attacks, and may cost 3 points.
#
# ImageNet-1k on the Hub is gated, and needs about 320 GB of disk. Accept its terms at
# https://huggingface.co/datasets/ILSVRC/imagenet-1k and run `hf auth login`, or name a folder:
#
#   accelerate launch scripts/finetune.py recipes/imagenet_clip_hardened.yaml
#   accelerate launch scripts/finetune.py recipes/imagenet_clip_hardened.yaml data.source=my/images output_dir=runs/mine

output_dir: runs/imagenet_clip_hardened
seed: 0

data:
  source: ILSVRC/imagenet-1k    # a Hub name, an image folder or a Parquet folder
  augment:
    flip: true                  # turn off where left and right matter, as in text: the views then stop mirroring too

model:
  backbone: ViT-B-32-quickgelu
  pretrained: openai
  particles: 5
  lora:
    rank: 4
    targets: [c_fc, c_proj]     # also: q, k, v, out
    last_blocks: null
  head:
    templates: ["a photo of a {}."]
    trainable: null             # by itself true where the class names mean nothing

train:
  objective: svgd+
  epochs: 3
  batch_size: 16
  lr: 2e-4
  hardening:
    passes: 4

router:
  size: 2
  clean_drop: 0.03
