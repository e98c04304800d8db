# Five hardened adapters on OpenAI's ViT-B/32, trained on the 8x8 digits that ship with scikit-learn.
# Needs no data; the first run downloads the backbone (605 MB).
#
#   clip-disco finetune recipes/quickstart.yaml
#   clip-disco finetune recipes/quickstart.yaml train.epochs=3 output_dir=runs/longer

output_dir: runs/quickstart
seed: 0

data:
  source: sklearn:digits
  train_images: 720             # half of them, for a short wait

model:
  backbone: ViT-B-32-quickgelu
  pretrained: openai
  particles: 5
  lora:
    rank: 4
    targets: [c_fc, c_proj]
  head:
    templates: ['a photo of the number: "{}".']

train:
  objective: svgd+
  epochs: 1
  batch_size: 16                # small batches give a short run more steps
  lr: 7e-4
  hardening:
    passes: 2

router:
  size: 2                       # adapters active at each layer
  clean_drop: 0.0075            # the accuracy that the defence may cost
