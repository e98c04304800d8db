# A quick look at the accuracy that your images allow: five adapters on the last 4 blocks of OpenAI's ViT-B/32, behind
# random views. It is not hardened, so it does not hold against a strong attack. Serve imagenet_clip.yaml.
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
    flip: true                  # turn off where left and right matter, as in text: the views then stop mirroring too

model:
  backbone: ViT-B-32-quickgelu
  pretrained: openai
  particles: 5
  lora:
    rank: 4
    targets: [c_fc, c_proj]     # also: q, k, v, out
    last_blocks: 4              # the 8 blocks below run once for all particles
  head:
    templates: ["a photo of a {}."]
    trainable: null             # by itself true where the class names mean nothing

train:
  objective: svgd+
  epochs: 1
  batch_size: 32                # over all processes
  accumulation: 1               # more parts for each batch, less memory
  lr: 5e-4
  precision: auto               # bf16 where the hardware has it
  hardening:
    passes: 0

router:
  size: 2                       # particles that answer each query
  clean_drop: 0.0075            # the accuracy that the views may cost
