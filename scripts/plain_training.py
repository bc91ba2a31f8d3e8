"""The peer of the training benchmarks: a plain PyTorch loop with arcface_torch's recipe and techniques.

SGD at 0.1 falling linearly, gradients clipped at 5, mirror images, torchvision transforms in two loader processes,
the margin added in place without gradients, and the head in fp32. Beyond that recipe, it uses channels-last memory.
The network is the same class that facekit trains.
"""

import itertools
import time

import torch
from torch.nn import functional
from torchvision import datasets, transforms

from facekit.models.backbones.iresnet import IResNet
from facekit.models.backbones.mobilefacenet import MobileFaceNet

# The network, its embedding size and the published weight decay.
MODELS = {"mobilefacenet": (MobileFaceNet, 128, 1e-4), "iresnet": (IResNet, 512, 5e-4)}


def train(root, backbone, batch_size, seconds, mixed=False, warm_up_steps=0, cpu_time=False):
    """Returns the network, the images seen, and the images a second after `warm_up_steps`."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps = [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    photos = datasets.ImageFolder(root, transforms.Compose(steps), allow_empty=True)
    loader = torch.utils.data.DataLoader(
        photos, batch_size, shuffle=True, drop_last=True, num_workers=0 if cpu_time else 2, pin_memory=device == "cuda"
    )
    build, embedding_size, decay = MODELS[backbone]
    network = build().to(device, memory_format=torch.channels_last).train()
    centres = torch.nn.Parameter(0.01 * torch.randn(len(photos.classes), embedding_size, device=device))
    optimizer = torch.optim.SGD([*network.parameters(), centres], lr=0.1, momentum=0.9, weight_decay=decay)
    scaler = torch.amp.GradScaler(device, growth_interval=100, enabled=mixed and device == "cuda")
    rows, seen, start = torch.arange(batch_size, device=device), 0, now(cpu_time)
    for step, (images, labels) in enumerate(batch for _ in itertools.count() for batch in loader):
        if step <= warm_up_steps:
            seen, start = 0, now(cpu_time, wait=True)
        elapsed = (now(cpu_time) - start) / seconds
        if elapsed >= 1:
            break
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - elapsed)
        images = images.to(device, non_blocking=True, memory_format=torch.channels_last)
        labels = labels.to(device, non_blocking=True)
        # float16 on a GPU, as published, and bfloat16 on a CPU.
        with torch.autocast(device, enabled=mixed):
            embeddings = network(images)
        cosines = functional.linear(functional.normalize(embeddings.float()), functional.normalize(centres))
        cosines = cosines.clamp(-1, 1)
        with torch.no_grad():
            cosines[rows, labels] = (cosines[rows, labels].arccos() + 0.5).cos()
        scaler.scale(functional.cross_entropy(64 * cosines, labels)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen += batch_size
    return network.eval(), seen, seen / (now(cpu_time, wait=True) - start)


def now(cpu_time, wait=False):
    if wait and torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.process_time() if cpu_time else time.perf_counter()
