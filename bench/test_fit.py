"""The time of a search for a set-up that fits, and how good a mix it finds within a total of IPUs."""

import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from transformers import ViTConfig, ViTForImageClassification

import ipusim

JOB = "--precision half --ipus 4 --accumulation 64"


def seconds_of(arguments, statuses=(0,)):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "ipusim", *arguments.split()], capture_output=True, text=True
    )
    assert done.returncode in statuses, done.stdout + done.stderr
    return time.perf_counter() - start


@pytest.mark.parametrize(("name", "optimizer"), [("bert-large", "lamb"), ("gpt2", "adam")])
def test_fit(record, tmp_path, monkeypatch, name, optimizer):
    monkeypatch.chdir(tmp_path)
    job = f"example:{name} --optimizer {optimizer} {JOB}"
    first_try = seconds_of(f"profile {job} --pipeline --recompute", statuses=(0, 1))
    search = seconds_of(f"fit {job} -o plan.toml")
    planned = seconds_of(f"profile example:{name} --plan plan.toml")  # the status says that it fits
    record(f"ipusim fit, {name} training", search, "one profile", min(first_try, planned), at_most=30)


class UNet(nn.Module):
    """Five levels, from 64 to 1,024 channels."""

    def __init__(self):
        super().__init__()
        widths = [64 << level for level in range(5)]
        self.down = nn.ModuleList(map(two_convolutions, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * x, x, 2, stride=2) for x in widths[-2::-1])
        self.merge = nn.ModuleList(two_convolutions(2 * x, x) for x in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skipped = []
        for down in self.down[:-1]:
            skipped.append(down(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skipped.pop(), up(x)], 1))
        return self.head(x)


def two_convolutions(narrow, wide):
    return nn.Sequential(
        nn.Conv2d(narrow, wide, 3, padding=1), nn.ReLU(), nn.Conv2d(wide, wide, 3, padding=1), nn.ReLU()
    )


def model_and_options(name, training):
    if name == "ResNet-50":
        return "example:resnet50", {"dims": {"batch": 4}}
    with torch.device("meta"):
        if name == "UNet":
            model, inputs, loss = UNet(), (torch.empty(1, 3, 256, 256),), ipusim.CrossEntropy(axis=1)
        else:
            model = ViTForImageClassification(ViTConfig(num_labels=1000))
            inputs, loss = (torch.empty(2, 3, 224, 224),), ipusim.CrossEntropy()
    return model.train(training), {"inputs": inputs} | ({"loss": loss} if training else {})


@pytest.mark.parametrize("name", ["UNet", "ResNet-50", "ViT"])
@pytest.mark.parametrize("work", ["inference", "training"])
def test_total_ipus(record, name, work):
    """Against each mix of replicas and stages: as plain options, and as `fit` tunes it."""
    model, options = model_and_options(name, training := work == "training")
    options |= {"precision": "half"} | ({"optimizer": ipusim.optim.SGD(0.1, 0.9)} if training else {})
    plan = ipusim.fit(model, total_ipus=4, **options, accumulation=64 if training else None)
    print(*plan.mixes, *plan.notes, sep="\n")
    assert plan.fits

    seconds, trials = {}, []
    for replicas, ipus in ((4, 1), (2, 2), (1, 4)):
        mix = {"replicas": replicas, "ipus": ipus}
        mix |= {"accumulation": 64 // replicas} if training else {"iterations": 256}
        plain = ipusim.compile(model, **options, **mix, pipeline=ipus > 1).profile()
        tuned = ipusim.fit(model, **options, **mix)
        trials.append(tuned.trials)
        for how, profile in (("plain", plain), ("tuned", tuned.profile)):
            print(f"{replicas} x {ipus}, {how}: {profile.verdict}, {profile.throughput:,.1f} samples/s")
            if profile.fits:
                seconds[f"{replicas} replicas of {ipus}, {how}"] = 1 / profile.throughput
    best, work = min(seconds, key=seconds.get), f"fit --total-ipus 4, {name} {work}"
    record(f"{work}, a sample", 1 / plan.profile.throughput, best, seconds[best], at_most=1.03)
    record(f"{work}, search", plan.trials, "a fit of each mix", sum(trials), at_most=2, unit="profiles")
