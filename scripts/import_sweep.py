"""Imports varied architectures from both of torch's ONNX exporters, and compares each with torch.

python scripts/import_sweep.py FOLDER [NAME ...]

FOLDER keeps the exports, so a second run only imports. The status is 1 if any file fails.
"""

import argparse
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from facekit import FacekitError
from facekit.network import Network
from facekit.runtime.importing import import_model
from facekit.runtime.onnx_run import runner
from facekit.runtime.onnx_shapes import count_macs

# Each with its input's side and any arguments that it needs for that.
ARCHITECTURES = {
    "resnet10t": (112, {}),
    "mobilenetv3_small_050": (112, {}),
    "tf_efficientnet_lite0": (112, {}),
    "regnety_002": (112, {}),
    "ghostnet_050": (112, {}),
    "resnest14d": (112, {}),
    "convnextv2_atto": (112, {}),
    "edgenext_xx_small": (112, {}),
    "mobilevit_xxs": (128, {}),
    "vit_tiny_patch16_224": (112, {"img_size": 112, "depth": 4}),
    "swin_tiny_patch4_window7_224": (112, {"img_size": 112, "depths": (2, 2, 2, 1), "embed_dim": 48}),
    "levit_128s": (112, {"img_size": 112}),
    "shufflenet_v2_x1_0": (112, None),  # torchvision's
}
FREE = {"dynamic_axes": {"input": {0: "batch"}}}
EXPORTS = {
    "dynamo": {"dynamo": True},
    "dynamo-free": {"dynamo": True, "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)},
    "script": {"dynamo": False},
    "script-free": {"dynamo": False, **FREE},
}


def images_for(side: int) -> torch.Tensor:
    return torch.rand(3, 3, side, side, generator=torch.Generator().manual_seed(0)) * 2 - 1


def build(name: str) -> torch.nn.Module:
    side, arguments = ARCHITECTURES[name]
    torch.manual_seed(0)
    if arguments is None:
        module = torchvision.models.get_model(name, num_classes=512)
    else:
        module = timm.create_model(name, num_classes=512, **arguments)
    with torch.no_grad():
        # Fresh networks switch whole branches off with zeros, and their outputs hardly depend on the input.
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1 or not parameter.any())
        for layer in module.modules():
            layer.momentum = None
        module.train()(torch.rand(8, 3, side, side) * 2 - 1)
    return module.eval()


def export(name: str, how: str, path: Path) -> None:
    module, images = build(name), images_for(ARCHITECTURES[name][0])
    # torch counts attention only where it runs as plain products.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        outputs = module(images).detach()
    example = images[:2] if how.endswith("free") else images[:1]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example,), path, input_names=["input"], verbose=False, **EXPORTS[how])
    facts = {"macs": counter.get_total_flops() // 2 // len(images), "outputs": outputs.tolist()}
    path.with_suffix(".json").write_text(json.dumps(facts))


def check(name: str, path: Path) -> tuple[bool, str]:
    facts, images = json.loads(path.with_suffix(".json").read_text()), images_for(ARCHITECTURES[name][0])
    try:
        model = import_model(path, "arcface")
        macs = count_macs(model.parse(), images[:1].shape)
        with torch.no_grad():
            found = [runner(model.parse())(images.numpy())[0], Network.from_onnx(model).module(images).numpy()]
    except FacekitError as error:
        return False, str(error)
    expected = np.array(facts["outputs"])
    errors = [np.abs(outputs - expected).max() / np.abs(expected).max() for outputs in found]
    passed = abs(macs / facts["macs"] - 1) < 0.02 and max(errors) < 1e-3
    return passed, f"{macs:13,} MACs, torch {facts['macs']:13,}; error {errors[0]:.0e}, read into torch {errors[1]:.0e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--exports", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    for name in options.names:
        for how in options.exports:
            path = options.folder / f"{name}-{how}.onnx"
            if not path.with_suffix(".json").exists():
                export(name, how, path)
            passed, text = check(name, path)
            failures += not passed
            print(f"{'ok  ' if passed else 'FAIL'} {name:29}{how:12}{text}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
