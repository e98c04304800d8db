# Five rank-4 adapters on the last 4 blocks of OpenAI's ViT-B/32. The 8 blocks below
# run once for all particles and need no backward pass.
#
# ImageNet-1k on the Hub is gated, and needs about 320 GB of disk. Accept its terms at
# https://huggingface.co/datasets/ILSVRC/imagenet-1k and run `hf auth login`, or name a folder:
#
#   accelerate launch scripts/finetune.py recipes/imagenet_clip_fast.yaml
#   accelerate launch scripts/finetune.py recipes/imagenet_clip_fast.yaml data.source=my/images output_dir=runs/mine

output_dir: runs/imagenet_clip_fast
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
    targets: [c_fc, c_proj]     # also: q, k, v, out
    last_blocks: 4
  head:
    templates: ["a photo of a {}."]
    trainable: null             # by itself true where the class names mean nothing

train:
  objective: svgd+
  epochs: 1
  batch_size: 32                # over all processes
  accumulation: 1               # more passes for each batch, less memory
  lr: 5e-4
  precision: auto               # bf16 where the hardware has it

router:
  policy: gated                 # one pass for each answer; `subset` is the paper's router
  size: 2                       # adapters active at each layer
  clean_drop: 0.0075            # the accuracy given up for noise, as measured on validation images
