"""The CUDA paths. They start from a new process, since CUDA does not survive a fork."""

import functools
import os
import subprocess
import sys

import pytest
import torch

from tests.support import toys


@functools.cache
def gpus():
    if not torch.version.cuda:
        return 0
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(count, env=os.environ | gpu_environment()))


def gpu_environment():
    visible = os.environ["TEST_VISIBLE_DEVICES"]
    return {"CUDA_VISIBLE_DEVICES": "0,1" if visible == "all" else visible}


def on_gpu(lab, *arguments, devices=1, into="gpu"):
    if gpus() < devices:
        pytest.skip(f"needs {devices} GPU(s)")
    hardware = f"hardware=gpu hardware.devices={devices} run_dir={into}"
    lab.execute([sys.executable], "-m evenstep run", *arguments, hardware, env=gpu_environment())
    return lab.run(into)


@pytest.mark.parametrize("devices", [1, 2])
def test_gpus_take_the_step_that_the_cpu_takes(lab, devices):
    command = f"{toys.SEQUENCES} precision=fp64 optimizer=sgd train.clip_norm=1"
    gpu, cpu = on_gpu(lab, command, devices=devices), lab.train(command)
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        assert gpu.series(key) == pytest.approx(cpu.series(key), rel=1e-10)


@pytest.mark.parametrize(
    "precision", ["fp32", "tf32", "bf16", "fp16", "bf16_weights", "fp16_weights"]
)
def test_resume_is_exact_on_a_gpu(lab, precision):
    command = f"{toys.NOISY} precision={precision} hardware.workers=2"
    on_gpu(lab, command, "train.stop_after=7")
    on_gpu(lab, command).assert_identical_to(on_gpu(lab, command, into="unbroken"))
