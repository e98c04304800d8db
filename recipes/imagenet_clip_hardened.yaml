# imagenet_clip.yaml, also trained on images transferred from the public backbone. Without that, an opponent
# who attacks plain OpenCLIP fools the set with no query at all. One who runs this recipe himself still does:
# see docs/threat-model.md.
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
    flip: true                  # turn off where left and right matter, as in text

model:
  backbone: ViT-B-32-quickgelu
  pretrained: openai
  particles: 5
  lora:
    rank: 4
    targets: [c_fc, c_proj]
    last_blocks: null           # all 12: the attack acts from the first block on
  head:
    templates: ["a photo of a {}."]

train:
  objective: svgd+
  epochs: 1
  batch_size: 16
  lr: 7e-4
  transfer:
    share: 0.75                 # of each batch; the rest stays clean
    epsilon: 4/255
    steps: 2
  routed:
    weight: 4                   # of the loss on the router's own answers, which alone sees the transferred images
    spread: 1

router:
  policy: gated
  size: 2
  spread: 1                     # as in training. Hardening has spent the accuracy that more noise would need
