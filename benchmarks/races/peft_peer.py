"""The same particles as PEFT adapters, with the whole tower cast to bf16."""

import copy
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional as F

from clip_disco.models.adapters import AdapterParticles
from clip_disco.training.objectives import particle_losses

RECOMPILATIONS = 256  # PEFT's active adapter, each shape and each mode need their own
SHARED = "shared"


def _by_path(adapters: Any) -> dict[str, Any]:
    return {
        f"transformer.resblocks.{block}.mlp.{name}": lora
        for block, layers in adapters.items()
        for name, lora in layers.items()
    }


class BareTower:
    def __init__(self, particles: AdapterParticles) -> None:
        self.model: Any = copy.deepcopy(particles.tower.visual).to(torch.bfloat16).eval()
        self.mean, self.std, self.head = particles.mean, particles.std, particles.head

    def logits(self, images: Tensor, **options: Any) -> Tensor:
        return self.head(self.embeddings(images, **options))

    def embeddings(self, images: Tensor, **options: Any) -> Tensor:
        return self.model(((images - self.mean) / self.std).bfloat16(), **options)


class Peft(BareTower):
    def __init__(self, particles: AdapterParticles, compiled: bool = False) -> None:
        super().__init__(particles)
        loras = _by_path(particles.adapters)
        config = LoraConfig(r=4, lora_alpha=16, target_modules=list(loras))
        self.names = [f"p{index}" for index in range(particles.count)]
        self.model = get_peft_model(self.model, config, self.names[0])
        sources = {name: (loras, index) for index, name in enumerate(self.names)}
        sources |= {SHARED: (_by_path(particles.shared), 0)} if particles.has_shared else {}
        for name, (stacked, index) in sources.items():
            if name != self.names[0]:
                self.model.add_adapter(name, config)
            for path, lora in stacked.items():
                self.model.get_submodule(path).lora_A[name].weight.data = lora.lora_A[index].detach().clone()
                self.model.get_submodule(path).lora_B[name].weight.data = lora.lora_B[index].detach().clone()
        self.model.to(torch.bfloat16).eval()
        self.weights = [weight for name, weight in self.model.named_parameters() if "lora_" in name]
        self.optimiser = torch.optim.AdamW(self.weights, lr=0.0, fused=True)
        if compiled:
            torch._dynamo.config.recompile_limit = RECOMPILATIONS
            for block in self.model.transformer.resblocks:
                block.compile(dynamic=True)

    def particle(self, index: int, images: Tensor) -> Tensor:
        self.model.set_adapter(self.names[index])
        return self.logits(images)

    def train_step(self, images: Tensor, labels: Tensor) -> float:
        logits = torch.stack([self.particle(index, images) for index in range(len(self.names))])
        for weight in self.weights:
            weight.requires_grad_()  # set_adapter froze all but the last
        loss = F.cross_entropy(logits.mean(0), labels) + particle_losses(logits, labels).mean()
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.item()

    def mixed_batch(self, images: Tensor, members: Tensor) -> Tensor:
        names = [self.names[index] for index in members.flatten().tolist()]
        logits = self.logits(images.repeat(len(members), 1, 1, 1), adapter_names=names)
        return logits.unflatten(0, members.shape).mean(0)

    def loop(self, images: Tensor, members: Tensor) -> Tensor:
        sums = images.new_zeros(len(images), len(self.head.weight))
        for index in members.unique().tolist():
            rows = (members == index).any(0).nonzero().flatten().to(images.device)
            sums.index_add_(0, rows, self.particle(index, images[rows]))
        return sums / len(members)
