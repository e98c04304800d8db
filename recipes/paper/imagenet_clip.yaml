# The paper's ImageNet set: 2 of 5 adapters, 1.84M parameters in all. It follows Bella (Doan et al., 2024), whose
# code gives the keys marked "Bella". Neither gives those marked "ours".

output_dir: runs/paper/imagenet_clip

data:
  source: ILSVRC/imagenet-1k    # gated: see ../imagenet_clip.yaml
  augment: {flip: true}         # ours

model:
  backbone: ViT-B-32            # Bella
  pretrained: laion2b_s34b_b79k # Bella
  particles: 5
  lora: {rank: 4, alpha: 16, targets: [c_fc, c_proj]}  # Bella

train:
  objective: svgd+
  epochs: 1                     # ours
  batch_size: 128               # Bella
  lr: 2e-4                      # ours
  weight_decay: 0.1             # Bella
  svgd:
    sample_loss: sampled
  hardening: {passes: 0}

router:
  policy: subset
  views: null
  size: 2
  replacement: true             # as in the authors' code
