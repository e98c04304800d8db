# The default defence on OpenAI's ViT-B/32: five rank-4 adapters, hardened against their own attacks, behind random
# views. docs/defence.md explains it.
#
# ImageNet-1k on the Hub is gated, and needs about 320 GB of disk. Accept its terms at
# https://huggingface.co/datasets/ILSVRC/imagenet-1k and run `hf auth login`, or name a folder:
#
#   accelerate launch scripts/finetune.py recipes/imagenet_clip.yaml
#   accelerate launch scripts/finetune.py recipes/imagenet_clip.yaml data.source=my/images output_dir=runs/mine

output_dir: runs/imagenet_clip
seed: 0

data:
  source: ILSVRC/imagenet-1k    # a Hub name, an image folder or a Parquet folder
  augment:
    flip: true                  # turn off where left and right matter, as in text: the views then stop mirroring too
  unlabelled: null              # a folder of further images, which help where the labelled ones are few

model:
  backbone: ViT-B-32-quickgelu
  pretrained: openai
  particles: 5
  lora:
    rank: 4
    targets: [c_fc, c_proj]     # also: q, k, v, out
    last_blocks: null           # all 12: an attack acts from the first block on
  head:
    templates: ["a photo of a {}."]
    trainable: null             # by itself true where the class names mean nothing

train:
  objective: svgd+
  epochs: null                  # one, or up to 10 with fewer than 1,500 images. More epochs harden it further
  batch_size: 16                # over all processes
  accumulation: 1               # more parts for each batch, less memory
  lr: 2e-4                      # of the shared adapter, which learns the task
  precision: auto               # bf16 where the hardware has it
  hardening:
    epsilon: 0.05               # the attacker's radius, in pixel values from 0 to 1
    lr: 7e-4                    # of the particles

router:
  size: 2                       # adapters active at each layer
  clean_drop: 0.0075            # the accuracy that the defence may cost; `clip-disco tune` changes it later
